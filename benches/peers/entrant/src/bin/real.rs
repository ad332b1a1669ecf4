//! The workloads on real crates.

#[path = "../allocator.rs"]
mod allocator;

fn main() {
    entrant::main(real::WORKLOADS);
}
