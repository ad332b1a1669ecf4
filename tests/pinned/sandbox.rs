//! The pool in a hardened service.

use crate::device::Driver;
use crate::support::*;
use numaheap::pinned::PinnedPool;

/// Has seccomp give its `verdict` on each of `calls`, in this thread and those that it starts.
pub fn filter_this_thread(calls: &[libc::c_long], verdict: u32) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
        filter.push(step(libc::BPF_RET, 0, verdict));
    }
    filter.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: both calls only lower this thread's own rights, and the kernel reads the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
fn on_one_node_the_pool_survives_a_filter_that_kills_for_policy_calls() {
    let Some(_turn) = may_lock(3 * MIB) else { return };
    if (0..64).filter(|&node| PinnedPool::builder().node(node).build().is_ok()).count() > 1 {
        return skipped("this machine has several nodes");
    }
    in_child(|| {
        let calls = [libc::SYS_mbind, libc::SYS_move_pages, libc::SYS_get_mempolicy];
        filter_this_thread(&calls, libc::SECCOMP_RET_KILL_PROCESS);
        let builder = PinnedPool::builder;
        for builder in [builder(), builder().node(0), Driver::new().builder()] {
            builder.build().unwrap().alloc(2 * MIB).unwrap();
        }
    });
}
