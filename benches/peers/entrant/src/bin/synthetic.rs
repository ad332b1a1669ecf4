//! The synthetic workloads, apart from the real crates so that they link in seconds.

#[path = "../allocator.rs"]
mod allocator;

fn main() {
    entrant::main(synthetic::WORKLOADS);
}
