//! The `mpi` feature turns on `visit-mut` in syn 2, and so would compile most dependencies a second time. This
//! dependency keeps it on in every build.

use syn as _;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
