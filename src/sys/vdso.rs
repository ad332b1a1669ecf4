//! Finds a function in the vDSO, the library that the kernel maps into each process.
//!
//! `dlsym` may allocate, and the C library's own entry points can be wrapped by a preloaded library.

use super::call::keeping_errno;
use super::memory::pointer;
use core::ffi::CStr;
use libc::{Elf64_Ehdr, Elf64_Shdr, Elf64_Sym};

const DYNAMIC_SYMBOLS: u32 = 11;

/// The address of the function `name`. There is no vDSO under valgrind and some emulators.
pub fn find(name: &CStr) -> Option<usize> {
    // SAFETY: the function has no preconditions.
    let image = keeping_errno(|| unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) }) as usize;
    // SAFETY: the kernel maps a whole ELF file there for good, and its offsets lie within it.
    unsafe {
        let header = pointer::<Elf64_Ehdr>(image).as_ref()?;
        let sections: &[Elf64_Shdr] = table(image + header.e_shoff as usize, header.e_shnum.into());
        let symbols = sections.iter().find(|section| section.sh_type == DYNAMIC_SYMBOLS)?;
        let names = image + sections.get(symbols.sh_link as usize)?.sh_offset as usize;
        let count = symbols.sh_size as usize / size_of::<Elf64_Sym>();
        let symbol = table::<Elf64_Sym>(image + symbols.sh_offset as usize, count)
            .iter()
            .find(|symbol| CStr::from_ptr(pointer(names + symbol.st_name as usize)) == name)?;
        Some(image + (symbol.st_value - (symbols.sh_addr - symbols.sh_offset)) as usize)
    }
}

/// # Safety
/// So many entries lie at `address`, and never change.
unsafe fn table<T>(address: usize, count: usize) -> &'static [T] {
    // SAFETY: as the caller promises.
    unsafe { core::slice::from_raw_parts(pointer(address), count) }
}
