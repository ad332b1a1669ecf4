//! A shard: some of an arena's spans, under one lock.
//!
//! Each thread takes its small blocks from one shard, which it has to itself while there are no
//! more threads than shards. A block always returns to the shard that it came from. So threads
//! rarely meet at a lock or on a cache line, and no block is reused on the wrong node.

use crate::node::arena::Want;
use crate::node::desk::announce_idle_memory;
use crate::node::permanent::Link;
use crate::node::region::Tag;
use crate::node::settings::settings;
use crate::node::span::{Span, SpanList};
use crate::node::spare::Spares;
use crate::node::tray::Trays;
use crate::node::{Arena, Run, permanent};
use crate::policy::bins::SPARE_MAX;
use crate::policy::class::Class;
use crate::sys::lock::{Hold, Lock};
use crate::sys::{clock, numa};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const SHARDS_PER_ARENA: usize = 64;

/// Whom a shard serves. Threads share the remaining ones.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Client {
    /// The heap itself, whose blocks so stay apart from the program's.
    Heap = 0,
    /// Threads without a cache, such as those that are ending.
    Direct = 1,
    /// `OnNode`, whose spans are never spilled ones.
    #[cfg(feature = "allocator-api2")]
    Bound = 2,
    /// A heap profile's samples, which no thread so takes for its own.
    #[cfg(feature = "profile")]
    Sampler = 3,
}

const FIRST_FOR_THREADS: usize = 3 + cfg!(feature = "profile") as usize;

/// In a large heap each block of a batch has another span, whose records are in no cache. Freeing so
/// many blocks takes about as long as fetching them.
const LOOKAHEAD: usize = 8;

struct Spans {
    /// Those with blocks in use and blocks free. Full ones are on no list.
    partial: [SpanList; Class::COUNT],
    spare: Spares,
}

pub struct Shard {
    spans: Lock<Spans>,
    /// What the tags of its spans say. Never zero.
    pub number: u16,
    /// The bytes of its blocks that the program or a thread's cache holds.
    held: AtomicUsize,
    /// The bytes of its spare spans, for those who do not hold the lock.
    spare: AtomicUsize,
    /// How many threads use it.
    threads: AtomicUsize,
    pub(super) trays: Link<Trays>,
}

impl Arena {
    fn shard_at(&self, index: usize) -> Option<&'static Shard> {
        let link = &self.shards[index];
        link.get().or_else(|| {
            let _guard = self.mapping.lock();
            if link.get().is_none() {
                // SAFETY: zeroes are an open lock around empty lists, and integers.
                let shard = unsafe { permanent::zeroed::<Shard>() }?;
                shard.number = self.number * SHARDS_PER_ARENA as u16 + index as u16;
                link.set(shard);
            }
            link.get()
        })
    }

    pub fn shard_for(&self, client: Client) -> Option<&'static Shard> {
        self.shard_at(client as usize)
    }

    /// Joins a shard that has no thread, or failing that the one that goes with this CPU. Each shard
    /// keeps a partly used span of each class, so there are only twice as many as can be busy at once,
    /// and on a small machine eight, for its threads that mostly wait.
    pub fn join_shard(&self) -> Option<&'static Shard> {
        let count = (2 * settings().cpus.len()).clamp(8, SHARDS_PER_ARENA - FIRST_FOR_THREADS);
        let shard = |index: usize| self.shard_at(FIRST_FOR_THREADS + index);
        let is_now_ours =
            |shard: &&Shard| shard.threads.compare_exchange(0, 1, Relaxed, Relaxed).is_ok();
        (0..count).map_while(shard).find(is_now_ours).or_else(|| {
            let shared = shard(numa::current_cpu().unwrap_or(0) as usize % count)?;
            shared.threads.fetch_add(1, Relaxed);
            Some(shared)
        })
    }

    pub(super) fn shards(&self) -> impl Iterator<Item = &'static Shard> {
        self.shards.iter().filter_map(|link| link.get())
    }

    pub(super) fn shards_of_threads(&self) -> impl Iterator<Item = &'static Shard> {
        self.shards[FIRST_FOR_THREADS..].iter().map_while(|link| link.get())
    }

    /// The bytes of its shards' spare spans.
    pub fn spare_bytes(&self) -> usize {
        self.shards().map(|shard| shard.spare.load(Relaxed)).sum()
    }

    /// Frees its shards' spare spans, and says whether there were any.
    pub fn release_spares(&self) -> bool {
        let release = |shard: &Shard| {
            let (now, mut spans) = (clock::millis(), shard.spans.lock());
            while let Some(run) = spans.spare.dissolve_one() {
                run.vacate(now);
            }
            shard.spare.store(0, Relaxed);
        };
        let found =
            self.shards().filter(|shard| shard.spare.load(Relaxed) > 0).map(release).count();
        if found > 0 {
            announce_idle_memory();
        }
        found > 0
    }

    /// The bytes of small blocks that the program or a thread's cache holds.
    pub fn small_bytes(&self) -> usize {
        let of_program =
            self.shards[Client::Direct as usize..].iter().filter_map(|link| link.get());
        of_program.map(|shard| shard.held.load(Relaxed)).sum()
    }
}

impl Shard {
    #[inline]
    pub(super) fn numbered(number: u16) -> Option<&'static Self> {
        let number = usize::from(number);
        Arena::numbered(number / SHARDS_PER_ARENA)?.shards[number % SHARDS_PER_ARENA].get()
    }

    /// Whether the shard with this number belongs to the same arena as that with `other`.
    #[inline]
    pub fn same_arena(number: u16, other: u16) -> bool {
        usize::from(number ^ other) < SHARDS_PER_ARENA
    }

    pub(super) fn lock(&self) -> &dyn Hold {
        &self.spans
    }

    pub(super) fn arena(&self) -> Option<&'static Arena> {
        Arena::numbered(usize::from(self.number) / SHARDS_PER_ARENA)
    }

    pub(super) fn has_threads(&self) -> bool {
        self.threads.load(Relaxed) > 0
    }

    /// Counts `blocks` of this shard's as freed by a thread of the arena `from`, if they were the
    /// program's.
    pub(super) fn note_freed(&self, blocks: usize, from: &Arena) {
        let number = usize::from(self.number);
        if number / SHARDS_PER_ARENA != usize::from(from.number)
            && number % SHARDS_PER_ARENA != Client::Heap as usize
        {
            from.counters.cross_node_frees.fetch_add(blocks as u64, Relaxed);
        }
    }

    /// Undoes [`Arena::join_shard`].
    pub fn leave(&self) {
        self.threads.fetch_sub(1, Relaxed);
    }

    /// Fills `entries` from its end backwards with blocks of `class`, and returns how many it got.
    /// It uses the `offered` run and resident pages of `arena`, and never grows the heap.
    pub fn take(
        &self,
        arena: &Arena,
        class: Class,
        entries: &[AtomicUsize],
        mut offered: Option<Run>,
    ) -> usize {
        let mut spans = self.spans.lock();
        let Spans { partial, spare } = &mut *spans;
        let (list, mut left) = (&mut partial[class.index()], entries.len());
        let cut = |run: Run| Span::new(run, class, self.number);
        // An offered run goes first, so that it is never left as an empty span.
        while left > 0 {
            let listed = list.first().filter(|_| offered.is_none());
            let Some(span) = listed.or_else(|| {
                let span = offered.take().map(cut).or_else(|| spare.reuse(class, self.number));
                let span = span.or_else(|| arena.take(Want::span(class)).map(cut));
                span.inspect(|span| list.push(span))
            }) else {
                break;
            };
            left -= span.take(&entries[..left]);
            if span.is_full() {
                list.remove(span);
            }
        }
        self.spare.store(spare.bytes(), Relaxed);
        let count = entries.len() - left;
        self.held.store(self.held.load(Relaxed) + count * class.size(), Relaxed);
        count
    }

    /// Frees those `blocks` that are this shard's. Moves the others to the front. Returns how many
    /// those are, and the bytes freed.
    ///
    /// # Safety
    /// As for [`send_home`].
    #[inline]
    unsafe fn put(&self, blocks: &[AtomicUsize]) -> (usize, usize) {
        let mut spans = self.spans.lock();
        let Spans { partial, spare } = &mut *spans;
        let (mut done, mut others, mut bytes, mut now) = (0, 0, 0, None);
        while let Some(block) = blocks.get(done).map(|entry| entry.load(Relaxed)) {
            if let Some(later) = blocks.get(done + LOOKAHEAD) {
                // SAFETY: that block has not been freed yet.
                unsafe { Span::prefetch(later.load(Relaxed)) };
            }
            // SAFETY: the block is in a span.
            let tag = unsafe { Tag::of(block) };
            if tag.owner.load(Relaxed) != self.number {
                blocks[others].store(block, Relaxed);
                (done, others) = (done + 1, others + 1);
                continue;
            }
            // SAFETY: the block is in use, and its shard is this one.
            let span = unsafe { Span::of(block, tag) };
            let (was_full, count) = (span.is_full(), span.put(&blocks[done..]));
            (done, bytes) = (done + count.max(1), bytes + count * span.size());
            let list = &mut partial[span.class().index()];
            if was_full {
                list.push(span);
            }
            if span.is_empty() {
                list.remove(span);
                // SAFETY: the span is on no list, and no block of it is left to lead here.
                unsafe {
                    match spare.bytes() < SPARE_MAX {
                        true => spare.keep(span),
                        false => span.dissolve().vacate(*now.get_or_insert_with(clock::millis)),
                    }
                }
            }
        }
        self.held.store(self.held.load(Relaxed) - bytes, Relaxed);
        let is_first_spare = self.spare.load(Relaxed) == 0 && spare.bytes() > 0;
        self.spare.store(spare.bytes(), Relaxed);
        drop(spans);
        if is_first_spare || now.is_some() {
            announce_idle_memory();
        }
        (others, bytes)
    }
}

/// Frees small blocks of any classes and shards, taking each shard's lock once. `from` is the
/// arena of the thread that freed them. Returns their bytes, and leaves the entries in disorder.
///
/// # Safety
/// The blocks are in use, and the caller's to free.
pub unsafe fn send_home(mut blocks: &[AtomicUsize], from: &Arena) -> usize {
    let mut freed = 0;
    while let Some(first) = blocks.first() {
        // SAFETY: the block is in a span.
        let owner = unsafe { Tag::of(first.load(Relaxed)) }.owner.load(Relaxed);
        let Some(shard) = Shard::numbered(owner) else {
            break;
        };
        // SAFETY: as the caller promises.
        let (others, bytes) = unsafe { shard.put(blocks) };
        freed += bytes;
        shard.note_freed(blocks.len() - others, from);
        blocks = &blocks[..others];
    }
    freed
}
