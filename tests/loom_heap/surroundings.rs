//! Stand-ins for what the modelled files call, under the paths that they use. None synchronises.

pub mod sys {
    pub(crate) use crate::{bell, lock, sync};

    pub mod memory {
        pub struct Extent {
            pub start: usize,
            pub len: usize,
        }

        impl Extent {
            pub fn between(start: usize, end: usize) -> Self {
                Self { start, len: end - start }
            }

            pub fn end(&self) -> usize {
                self.start + self.len
            }
        }

        pub fn map(len: usize) -> Result<Extent, ()> {
            #[repr(align(4096))]
            struct Slab(std::cell::UnsafeCell<[u8; 64 << 10]>);
            assert!(len <= size_of::<Slab>());
            Ok(Extent { start: crate::world::zeroed::<Slab>().0.get().expose_provenance(), len })
        }

        pub fn pointer<T>(address: usize) -> *mut T {
            std::ptr::with_exposed_provenance_mut(address)
        }
    }
}

pub mod policy {
    pub(crate) use crate::units;

    pub mod bins {
        pub const OUTBOUND_BLOCKS: usize = 256;
    }

    pub mod class {
        /// The only class. One of its blocks is worth a sweep.
        #[derive(Clone, Copy, PartialEq, Eq, Debug)]
        pub struct Class;

        impl Class {
            pub const COUNT: usize = 1;

            pub fn all() -> impl Iterator<Item = Self> {
                [Self].into_iter()
            }

            pub fn index(self) -> usize {
                0
            }

            pub fn size(self) -> usize {
                crate::units::PAGE
            }
        }
    }
}

pub mod thread {
    pub(crate) use crate::{bin, cache, slots};

    pub mod life {
        pub fn caches() -> impl Iterator<Item = &'static crate::cache::Cache> {
            [crate::world::world().cache].into_iter()
        }
    }

    pub mod local {
        use crate::cache::Cache;
        use std::cell::Cell;

        // SAFETY: all zeroes is a cache that nobody uses.
        pub static NO_CACHE: Cache = unsafe { std::mem::zeroed() };

        loom::thread_local! {
            pub static CACHE: Cell<&'static Cache> = Cell::new(&NO_CACHE);
        }

        pub fn cache() -> &'static Cache {
            CACHE.with(Cell::get)
        }
    }
}

pub mod sampling {
    pub struct Sampling {
        pub skipped: crate::cache::Count,
    }
}

pub mod node {
    use crate::lock::Lock;
    use crate::units::Pages;
    use crate::world::{self, world};
    pub(crate) use crate::{permanent, tray};

    pub struct Arena {
        pub mapping: Lock<()>,
        pub desk: desk::Desk,
        pub counters: Counters,
    }

    pub struct Counters {
        pub left_behind: [std::sync::atomic::AtomicI64; 4],
        pub idle: usize,
    }

    impl Arena {
        pub fn all() -> impl Iterator<Item = &'static Self> {
            [world().arena].into_iter()
        }

        pub fn total(&self, pick: fn(&Counters) -> &usize) -> usize {
            *pick(&self.counters)
        }

        pub fn shards_of_threads(&self) -> impl Iterator<Item = &'static shard::Shard> {
            [world().shard].into_iter()
        }

        pub fn release_spares(&self) -> bool {
            false
        }

        pub fn spare_bytes(&self) -> usize {
            0
        }
    }

    pub struct Run(usize);

    impl Run {
        pub unsafe fn from_parts(start: usize, _: Pages) -> Self {
            Self(start)
        }

        pub fn release(self) {
            world::free(self.0);
        }
    }

    pub mod budget {
        pub fn negligible() -> usize {
            0
        }

        pub fn charge_anyway(_: usize) {}
    }

    pub mod desk {
        use crate::bell::{Bell, Call};

        pub struct Desk {
            pub bell: Bell,
            pub takes_errands: std::sync::atomic::AtomicBool,
        }

        pub fn announce_idle_memory() {
            crate::world::world().arena.desk.bell.ring(Call::Freed);
        }
    }

    pub mod region {
        use crate::policy::class::Class;
        use std::sync::atomic::AtomicU16;

        pub struct Tag {
            pub owner: AtomicU16,
        }

        impl Tag {
            pub unsafe fn of(_: usize) -> &'static Self {
                static TAG: Tag = Tag { owner: AtomicU16::new(1) };
                &TAG
            }

            pub fn class(&self) -> Option<Class> {
                Some(Class)
            }
        }
    }

    pub mod shard {
        use super::{Arena, Run};
        use crate::permanent::Link;
        use crate::policy::class::Class;
        use crate::sync::{AtomicUsize, Ordering::Relaxed};
        use crate::tray::Trays;
        use crate::world::{self, world};

        pub struct Shard {
            pub trays: Link<Trays>,
        }

        impl Shard {
            pub fn numbered(_: u16) -> Option<&'static Self> {
                Some(world().shard)
            }

            pub fn arena(&self) -> Option<&'static Arena> {
                Some(world().arena)
            }

            pub fn has_threads(&self) -> bool {
                true
            }

            pub fn note_freed(&self, _: usize, _: &Arena) {}

            pub fn take(
                &self,
                _: &Arena,
                _: Class,
                slots: &[AtomicUsize],
                _: Option<Run>,
            ) -> usize {
                let blocks = std::iter::from_fn(|| world().in_spans.borrow_mut().pop());
                let filled = slots.iter().rev().zip(blocks);
                filled.map(|(slot, block)| slot.store(world::write_to(block), Relaxed)).count()
            }
        }

        /// Spoils the slots, as the real one may.
        pub unsafe fn send_home(blocks: &[AtomicUsize], _: &Arena) -> usize {
            for slot in blocks {
                world::free(slot.load(Relaxed));
                slot.store(0, Relaxed);
            }
            blocks.len() * Class.size()
        }
    }
}
