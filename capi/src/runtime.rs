//! Finds an operator in the program's C++ library, whichever that is and however it was loaded.
//!
//! `dlsym` cannot do this. It does not see a library that came in with `RTLD_LOCAL`, as it does
//! behind a Python module, and `dlopen`ing that for a handle needs memory just when there is none.
//! So this reads the loaded objects' own hash tables.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::with_exposed_provenance as at;
use core::slice;
use libc::{Elf64_Sym, PT_DYNAMIC, dl_phdr_info};

/// `std::get_new_handler`, which tells a C++ library from others that replace its operators.
const HALLMARK: &CStr = c"_ZSt15get_new_handlerv";

const DT_NULL: usize = 0;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const SHN_UNDEF: u16 = 0;

/// The function with this mangled name in the first C++ library that has one.
pub fn operator(name: &CStr) -> Option<*const c_void> {
    type Search<'a> = (&'a CStr, Option<usize>);

    unsafe extern "C" fn visit(object: *mut dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object that stays loaded meanwhile, and passes on `search`.
        unsafe {
            let (name, found) = &mut *search.cast::<Search>();
            *found = find(&*object, HALLMARK).and_then(|_| find(&*object, name));
            found.is_some().into()
        }
    }

    let mut search: Search = (name, None);
    // SAFETY: `visit` gets the argument that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1.map(at)
}

/// The address at which `object` defines `name`.
///
/// # Safety
/// The object is loaded.
unsafe fn find(object: &dl_phdr_info, name: &CStr) -> Option<usize> {
    let base = object.dlpi_addr as usize;
    let hash = (name.to_bytes().iter())
        .fold(5381_u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
    // SAFETY: these are the tables that the loader itself uses, read as it reads them.
    unsafe {
        let (symbols, names) = (table(object, DT_SYMTAB)?, table(object, DT_STRTAB)?);
        // Four counts, a filter of 64-bit words, the buckets, and a hash for each hashed symbol.
        let words = at::<u32>(table(object, DT_GNU_HASH)?);
        let [buckets, unhashed, filter, _] = words.cast::<[u32; 4]>().read().map(|it| it as usize);
        let first_bucket = words.add(4 + 2 * filter);
        let first = *first_bucket.add((hash as usize).checked_rem(buckets)?) as usize;
        for hashed in first.checked_sub(unhashed).filter(|_| first != 0)?.. {
            let symbol = &*at::<Elf64_Sym>(symbols).add(unhashed + hashed);
            let its_name = CStr::from_ptr(at::<c_char>(names + symbol.st_name as usize));
            if symbol.st_shndx != SHN_UNDEF && its_name == name {
                return Some(base + symbol.st_value as usize);
            }
            let ends_bucket = *first_bucket.add(buckets + hashed) & 1 == 1;
            if ends_bucket {
                break;
            }
        }
        None
    }
}

/// The address of a table that the dynamic section of `object` names.
///
/// # Safety
/// The object is loaded.
unsafe fn table(object: &dl_phdr_info, wanted: usize) -> Option<usize> {
    let base = object.dlpi_addr as usize;
    // SAFETY: the headers are mapped, and so is the section, which is an array of pairs.
    let entries: &[[usize; 2]] = unsafe {
        let headers = slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        let section = headers.iter().find(|header| header.p_type == PT_DYNAMIC)?;
        let count = section.p_memsz as usize / size_of::<[usize; 2]>();
        slice::from_raw_parts(at(base.wrapping_add(section.p_vaddr as usize)), count)
    };
    let mut entries = entries.iter().take_while(|[tag, _]| *tag != DT_NULL);
    let &[_, address] = entries.find(|[tag, _]| *tag == wanted)?;
    // The loader has added the base already, unless the section is read-only.
    Some(if address < base { base.wrapping_add(address) } else { address })
}
