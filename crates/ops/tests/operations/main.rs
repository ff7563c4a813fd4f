//! Holds each fused operation, forward and backward, to its reference in double precision.

mod attention;
mod harness;
mod layers;
mod optimizer;
mod sampling;
mod threads;
