//! The synthetic workloads, apart from the real crates so that they link in seconds.

fn main() {
    entrant::main(synthetic::WORKLOADS);
}
