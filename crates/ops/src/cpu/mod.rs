//! What the CPU forms of all operations share.

pub mod bf16;
pub mod math;
mod matrix;
pub mod product;
pub mod rows;

pub use matrix::Matrix;

/// Compiles a block for each vector width and picks the widest that the machine has. Functions called
/// from it must be inlined to benefit.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::cpu::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// The `FnOnce` bound matters: a closure of any other kind is called through a shim that is not inlined.
#[inline(always)]
pub fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}
