//! The library's work as a program.

fn main() {
    anywhere::work(64);
    anywhere::use_the_interface();
}
