//! The names of the process's functions, from the symbol tables of the files that it has mapped.
//!
//! A table is read a piece at a time, so its length does not matter, and nothing in it is trusted.

use super::file::{self, File};
use core::ops::Range;

const PT_LOAD: u32 = 1;
const PF_X: u32 = 1;
const SHT_SYMTAB: u32 = 2;
const SHT_DYNSYM: u32 = 11;
const STT_FUNC: u8 = 2;

/// The bytes of a symbol, and how many are read at once.
const SYMBOL: usize = 24;
const BATCH: usize = 128;

/// Code that is mapped from a file.
pub struct Code<'a> {
    pub addresses: Range<usize>,
    pub path: &'a str,
    offset: u64,
}

/// Visits all such code.
pub fn each_code(mut visit: impl FnMut(Code)) {
    fn parse(line: &str) -> Option<Code<'_>> {
        let mut fields = line.splitn(6, ' ');
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let (offset, path) = (hex(fields.next()?)? as u64, fields.nth(2)?.trim_start());
        let code = Code { addresses: hex(start)?..hex(end)?, path, offset };
        (access.contains('x') && path.starts_with('/')).then_some(code)
    }
    file::lines(format_args!("/proc/thread-self/maps"), |line| _ = parse(line).map(&mut visit));
}

/// The bytes of a structure in the file.
struct Record<const N: usize>([u8; N]);

impl<const N: usize> Record<N> {
    fn read(file: &File, offset: u64) -> Option<Self> {
        let mut bytes = [0; N];
        file.fill_from(offset, &mut bytes).map(|()| Self(bytes))
    }

    fn u16(&self, at: usize) -> u64 {
        u16::from_ne_bytes(core::array::from_fn(|index| self.0[at + index])).into()
    }

    fn u32(&self, at: usize) -> u32 {
        u32::from_ne_bytes(core::array::from_fn(|index| self.0[at + index]))
    }

    fn u64(&self, at: usize) -> u64 {
        u64::from_ne_bytes(core::array::from_fn(|index| self.0[at + index]))
    }
}

/// The symbols of some [`Code`]: all of them, or in a stripped file those that it exports.
pub struct Symbols {
    file: File,
    /// What the loader has added to the file's addresses.
    pub bias: usize,
    table: Range<u64>,
    names: Range<u64>,
}

impl Symbols {
    pub fn of(code: &Code) -> Option<Self> {
        let file = File::open(format_args!("{}", code.path))?;
        let header = Record::<64>::read(&file, 0).filter(|it| it.0.starts_with(b"\x7fELF\x02"))?;
        let segment =
            |index: u64| Record::<56>::read(&file, header.u64(32).checked_add(index * 56)?);
        let section =
            |index: u64| Record::<64>::read(&file, header.u64(40).checked_add(index * 64)?);
        let is_mapped = |it: &Record<56>| {
            (it.u32(0), it.u32(4) & PF_X) == (PT_LOAD, PF_X)
                && code.offset < it.u64(8).saturating_add(it.u64(32))
        };
        let mapped = (0..header.u16(56)).map_while(segment).find(is_mapped)?;
        let start = mapped.u64(16).wrapping_sub(mapped.u64(8)).wrapping_add(code.offset);
        let find = |kind| (0..header.u16(60)).map_while(section).find(|it| it.u32(4) == kind);
        let table = find(SHT_SYMTAB).or_else(|| find(SHT_DYNSYM))?;
        let place = |it: &Record<64>| it.u64(24)..it.u64(24).saturating_add(it.u64(32));
        let (names, table) = (place(&section(table.u32(40).into())?), place(&table));
        Some(Self { file, bias: code.addresses.start.wrapping_sub(start as usize), table, names })
    }

    /// Visits the addresses of each function, with what [`Self::name`] needs.
    pub fn each_function(&self, mut visit: impl FnMut(Range<usize>, u32)) -> Option<()> {
        let mut batch = [[0; SYMBOL]; BATCH];
        for offset in self.table.clone().step_by(BATCH * SYMBOL) {
            let batch = &mut batch[..BATCH.min((self.table.end - offset) as usize / SYMBOL)];
            self.file.fill_from(offset, batch.as_flattened_mut())?;
            for symbol in batch.iter().map(|&it| Record(it)).filter(|it| it.0[4] & 0xf == STT_FUNC)
            {
                let start = self.bias.wrapping_add(symbol.u64(8) as usize);
                visit(start..start.saturating_add(symbol.u64(16) as usize), symbol.u32(0));
            }
        }
        Some(())
    }

    /// As much of a function's mangled name as fits in `room`.
    pub fn name<'a>(&self, index: u32, room: &'a mut [u8]) -> Option<&'a [u8]> {
        let start = self.names.start.checked_add(index.into())?;
        let len = room.len().min(self.names.end.checked_sub(start)? as usize);
        self.file.fill_from(start, &mut room[..len])?;
        room[..len].split(|&byte| byte == 0).next().filter(|name| !name.is_empty())
    }
}
