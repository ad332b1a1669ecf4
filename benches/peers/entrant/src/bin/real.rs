//! The workloads on real crates.

fn main() {
    entrant::main(real::WORKLOADS);
}
