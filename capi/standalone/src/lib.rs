//! `libnumaheap_pool.so`: the pinned pool's functions alone, on top of the program's own `malloc`.

extern crate pool;
