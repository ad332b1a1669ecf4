//! Prefaults ahead of demand.

use crate::node::arena::{Purpose, Want};
use crate::node::grow::Manner;
use crate::node::{Arena, budget};
use crate::policy::stock::{self, Demand};
use crate::policy::units::Pages;
use crate::sys::clock;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

/// Keeps one arena's stock between its marks.
#[derive(Default)]
pub struct Stockist {
    demand: Demand,
}

impl Stockist {
    /// Prefaults one step if the stock is short, and says whether it did.
    pub fn restock(&mut self, arena: &'static Arena) -> bool {
        let desk = &arena.desk;
        let is_called = || desk.is_stocking.load(Relaxed) || desk.demand.load(Relaxed) > 0;
        let Some(_chores) = is_called().then(|| arena.chores.lock()).filter(|_| is_called()) else {
            return false;
        };
        if desk.demand_is_cancelled.swap(false, Relaxed) {
            self.demand = Demand::default();
        }
        let (asked, now) = (desk.demand.swap(0, Relaxed), clock::millis());
        self.demand.add(asked, now);
        let request = desk.request.load(Relaxed);
        let marks = self.demand.marks(request);
        desk.low_mark.store(marks.low, Relaxed);
        // Stock that was made for smaller requests may be in pieces too short for the present ones.
        let is_short = arena.total(|totals| &totals.stock) + marks.step / 2 < marks.target
            || (marks.target > 0 && arena.longest_idle().bytes() < request);
        let stocked = is_short
            && !desk.rush.is_on(now)
            && has_room(arena, marks.step, marks.target)
            && prefault(arena, marks.step);
        desk.is_stocking.store(stocked, Relaxed);
        stocked
    }
}

/// How long to wait before restocking, if a worker has just called for that.
pub fn head_start(arena: &Arena) -> Option<Duration> {
    let request = arena.desk.request.load(Relaxed);
    let is_called = arena.desk.demand.load(Relaxed) > 0;
    stock::head_start(request, arena.total(|totals| &totals.stock)).filter(|_| is_called)
}

/// Whether a step, and then a whole stock more, stay clear of every limit.
fn has_room(arena: &Arena, step: usize, target: usize) -> bool {
    budget::remaining() > step + 2 * target
        && budget::slack_after(step).to_prefault > target as isize
        && arena.node_slack_after(step) > target as isize
}

fn prefault(arena: &'static Arena, bytes: usize) -> bool {
    let (want, manner) = (Want::new(Pages::holding(bytes), Purpose::Stock), Manner::usual(true));
    manner.prefault && arena.grow(want, manner).map(|run| run.shelve(Purpose::Stock)).is_ok()
}
