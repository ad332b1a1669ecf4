//! Which arena a thread allocates from, and which policy that arena's memory gets.
//!
//! What the process inherited, from `numactl` or a cpuset, is read once and always wins.

use super::fallback;
use crate::options::Nodes;
use crate::policy::margins::node_headroom;
use crate::policy::units::HUGE_PAGE;
use crate::report::Fallback;
use crate::sys::ids::{CpuSet, NodeSet};
use crate::sys::memory::Extent;
use crate::sys::numa::{self, Policy};
use crate::sys::sandbox;
use crate::sys::topology::{Node, Topology};
use core::sync::atomic::{AtomicU16, Ordering::Relaxed};

/// Where an arena's pages lie.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u32)]
pub enum Site {
    /// Interleaved over the plan's homes.
    Spread = 0,
    On(Node),
}

/// The placement in force.
pub struct Plan {
    /// The nodes that memory may come from at all.
    pub allowed: NodeSet,
    /// Those of them that threads allocate on while they have room.
    pub homes: NodeSet,
    /// How many nodes with memory the machine has.
    machine_nodes: usize,
    /// The site of every thread, if it does not depend on the thread's CPU.
    fixed: Option<Site>,
    /// `None` where there is one node, or the policy can't be read and so must not be overridden.
    inherited: Option<Policy>,
}

impl Plan {
    pub fn new(placement: &Nodes) -> Self {
        let known = Topology::SYSTEM.try_with_memory();
        let permitted = || numa::allowed_nodes().ok();
        let allowed = match known {
            Some(nodes) if nodes.len() == 1 => return Self::decide(nodes, None, &Nodes::Local),
            Some(nodes) => narrow(nodes, &permitted().unwrap_or(nodes)),
            None => permitted().unwrap_or_else(|| only(Node(0))),
        };
        let inherited = numa::inherited_policy().ok();
        fallback::note(Fallback::NoPlacement, inherited.is_none() && allowed.len() > 1);
        Self {
            machine_nodes: known.unwrap_or(allowed).len(),
            ..Self::decide(allowed, inherited, placement)
        }
    }

    fn decide(allowed: NodeSet, inherited: Option<Policy>, placement: &Nodes) -> Self {
        let (allowed, homes, spread) = match (&inherited, placement) {
            (Some(Policy::Bind(nodes)), _) => {
                (narrow(allowed, nodes), narrow(allowed, nodes), false)
            }
            (Some(Policy::Prefer(nodes)), _) => (allowed, narrow(allowed, nodes), false),
            (Some(Policy::Interleave(nodes)), _) => (allowed, narrow(allowed, nodes), true),
            (Some(Policy::Local), _) | (_, Nodes::Local) => (allowed, allowed, false),
            (_, Nodes::Listed(nodes)) => (allowed, narrow(allowed, nodes), false),
            (_, Nodes::Interleave) => (allowed, allowed, true),
        };
        let fixed = match homes.len() {
            0 | 1 => Some(Site::On(Node(homes.first().unwrap_or(0)))),
            _ => spread.then_some(Site::Spread),
        };
        Self { allowed, homes, machine_nodes: allowed.len(), fixed, inherited }
    }

    /// Whether a thread's site follows its CPU.
    #[inline]
    pub fn follows_threads(&self) -> bool {
        self.fixed.is_none()
    }

    /// Whether memory needs a policy before it is faulted in.
    pub fn has_choice(&self) -> bool {
        self.allowed.len() > 1
    }

    /// The total and the available memory of the allowed nodes, if those are not all.
    pub fn confinement(&self) -> Option<(usize, usize)> {
        let confined = self.allowed.iter().filter(|_| self.allowed.len() < self.machine_nodes);
        let rooms = confined.filter_map(|node| Topology::SYSTEM.memory(Node(node)));
        rooms.map(|room| (room.total, room.available)).reduce(|a, b| (a.0 + b.0, a.1 + b.1))
    }

    /// Reads what the node of `site` has to spare.
    pub fn read_node_headroom(&self, site: Site) -> isize {
        const AMPLE: isize = isize::MAX / 2;
        let memory = match site {
            Site::On(node) if self.machine_nodes > 1 => Topology::SYSTEM.memory(node),
            _ => None,
        };
        memory.map_or(AMPLE, |it| node_headroom(it.total, it.available))
    }

    /// The site that the calling thread should allocate from.
    #[inline]
    pub fn current_site(&self) -> Site {
        /// One more than the home of each CPU, or zero until a thread has run there.
        static HOMES: [AtomicU16; 8 * size_of::<CpuSet>()] = [const { AtomicU16::new(0) }; _];
        if let Some(site) = self.fixed {
            return site;
        }
        let slot = |cpu: u32| HOMES.get(cpu as usize);
        if let Some(known @ 1..) = numa::current_cpu().and_then(slot).map(|slot| slot.load(Relaxed))
        {
            return Site::On(Node(u32::from(known) - 1));
        }
        let (cpu, node) = numa::current_cpu_and_node().unwrap_or((0, Node(0)));
        let home = Topology::SYSTEM.nearest(node, &self.homes).unwrap_or(node);
        if let Some(slot) = slot(cpu) {
            slot.store(home.0 as u16 + 1, Relaxed);
        }
        Site::On(home)
    }

    /// Sets the policy of a new mapping. A refusal leaves placement to the first touch.
    pub fn place(&self, extent: Extent, site: Site) {
        let Some(inherited) = self.inherited.as_ref().filter(|_| self.has_choice()) else {
            return;
        };
        let result = match (site, inherited) {
            (Site::Spread, Policy::Default) => numa::place(extent, &Policy::Interleave(self.homes)),
            (Site::Spread, _) => return,
            // A mere preference could spill outside the nodes that the user named.
            (Site::On(node), Policy::Bind(_)) => numa::place(extent, &Policy::Bind(self.allowed))
                .map(|()| _ = numa::place_first_on(extent, node)),
            (Site::On(node), _) => numa::place(extent, &Policy::Prefer(only(node))),
        };
        fallback::note(Fallback::NoPlacement, result.is_err());
    }

    /// Lets `extent` take pages from the node of `site` and no other, until it is placed again.
    pub fn confine(&self, extent: Extent, site: Site) {
        match site {
            Site::On(node) if self.has_choice() && self.inherited.is_some() => {
                _ = numa::place(extent, &Policy::Bind(only(node)));
            }
            _ => self.place(extent, site),
        }
    }

    /// Replaces any policy that the program has set on `extent`. With one node that is not worth a
    /// trial under a filter.
    pub fn replace_policy(&self, extent: Extent, site: Site) {
        if self.has_choice() || !sandbox::is_filtered() {
            _ = numa::place(extent, &Policy::Default);
            self.place(extent, site);
        }
    }

    /// Whether the kernel has put the page at `address` on another node than that of `site`.
    pub fn is_astray(&self, address: usize, site: Site) -> bool {
        let elsewhere = |node| site != Site::On(node) && site != Site::Spread;
        self.has_choice()
            && numa::node_of_page(address).is_ok_and(|node| node.is_some_and(elsewhere))
    }

    /// Brings home the fresh huge pages of `extent` that lie on another node. The kernel would rather
    /// take a huge page from there than small ones from a node whose free memory is in pieces.
    pub fn fetch_strays(&self, extent: Extent, site: Site) {
        let Site::On(node) = site else { return };
        let huge_pages = extent.start / HUGE_PAGE..extent.end().div_ceil(HUGE_PAGE);
        for address in huge_pages.map(|huge| extent.start.max(huge * HUGE_PAGE)) {
            if self.is_astray(address, site) {
                _ = numa::move_page(address, node);
            }
        }
    }

    /// The sites to spill to from `site`, best first: the other homes, then the other allowed nodes,
    /// each by distance.
    pub fn neighbours(&self, site: Site) -> impl Iterator<Item = Site> {
        let Site::On(from) = site else { return None.into_iter().flatten() };
        let mut left = self.allowed;
        let onward = core::iter::successors(Some(from), move |&last| {
            left.words_mut()[last.0 as usize / 64] &= !(1 << (last.0 % 64));
            Topology::SYSTEM.nearest(from, &narrow(left, &self.homes))
        });
        Some(onward.skip(1).map(Site::On)).into_iter().flatten()
    }
}

fn only(node: Node) -> NodeSet {
    let mut nodes = NodeSet::EMPTY;
    nodes.insert(node.0);
    nodes
}

/// The `nodes` that are `wanted`, or all of them if none is.
fn narrow(nodes: NodeSet, wanted: &NodeSet) -> NodeSet {
    Some(nodes.intersection(wanted)).filter(|both| !both.is_empty()).unwrap_or(nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(list: &str) -> NodeSet {
        NodeSet::parse(list).unwrap()
    }

    #[test]
    fn an_inherited_policy_wins_over_the_option() {
        let listed = Nodes::Listed(nodes("0"));
        let bound = Plan::decide(nodes("0,8,250"), Some(Policy::Bind(nodes("8,250"))), &listed);
        assert_eq!(
            (bound.allowed, bound.homes, bound.fixed),
            (nodes("8,250"), nodes("8,250"), None)
        );
        let preferred =
            Plan::decide(nodes("0,8"), Some(Policy::Prefer(nodes("8"))), &Nodes::Interleave);
        assert_eq!((preferred.allowed, preferred.fixed), (nodes("0,8"), Some(Site::On(Node(8)))));
        let spread = Plan::decide(nodes("0,8"), Some(Policy::Interleave(nodes("0,8"))), &listed);
        assert_eq!(spread.fixed, Some(Site::Spread));
    }

    #[test]
    fn a_cpuset_wins_over_a_list() {
        let plan = Plan::decide(nodes("1-2"), Some(Policy::Default), &Nodes::Listed(nodes("0")));
        assert_eq!((plan.homes, plan.fixed), (nodes("1-2"), None));
    }
}
