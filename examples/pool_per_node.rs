//! One rayon pool for each node, each with its own shard of a table.
//!
//! The main thread builds the shards, and a scope puts each on the node of the pool that will scan it.

#[global_allocator]
static HEAP: numaheap::NumaHeap = numaheap::NumaHeap::new();

#[cfg(target_os = "linux")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    use rayon::prelude::*;

    let mut shards = Vec::new();
    for node in linux::list("has_cpu")? {
        let build = || Vec::from_iter(0..2_000_000_u64);
        // A node may have no memory, or lie outside this process's cpuset.
        let Ok(shard) = numaheap::with_node(node, build) else { continue };
        let cpus = linux::list(&format!("node{node}/cpulist"))?;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(cpus.len());
        shards.push((node, shard, pool.start_handler(move |_| linux::stay_on(&cpus)).build()?));
    }
    std::thread::scope(|scope| {
        for (node, shard, pool) in &shards {
            scope.spawn(move || {
                // What the pool's own threads allocate is local without a word.
                let squares: Vec<_> = pool.install(|| shard.par_iter().map(|it| it * it).collect());
                let [shard, squares] = [shard, &squares].map(|it| numaheap::node_of(&it[1 << 20]));
                println!("pool on node {node}: shard on {shard:?}, result on {squares:?}");
            });
        }
    });
    Ok(())
}

#[cfg(target_os = "linux")]
mod linux {
    /// The numbers in one of the kernel's lists, such as `0-3,8`.
    pub fn list(file: &str) -> Result<Vec<u32>, Box<dyn std::error::Error>> {
        let text = std::fs::read_to_string(format!("/sys/devices/system/node/{file}"))?;
        let mut numbers = Vec::new();
        for range in text.trim().split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            numbers.extend(first.parse::<u32>()?..=last.parse()?);
        }
        Ok(numbers)
    }

    pub fn stay_on(cpus: &[u32]) {
        // SAFETY: the set is plain integers, and the kernel only reads it.
        unsafe {
            let mut set = std::mem::zeroed();
            cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu as usize, &mut set));
            libc::sched_setaffinity(0, size_of_val(&set), &set);
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("this example needs Linux");
}
