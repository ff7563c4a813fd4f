//! Products by cuBLASLt, which can add a bias and a residual and write f32 from bf16.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::from_ref;

use anyhow::Result;
use cudarc::cublaslt::result;
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Described, cublasLtMatmulPreferenceAttributes_t as Preferred,
};
use cudarc::driver::sys::CUstream;

use crate::Precision;
use crate::cuda::driver::{Address, Product, ProductShape};

/// What cuBLAS's manual advises for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Batches differ in their number of rows, so old plans are let go.
const MOST_PLANS: usize = 1 << 14;

pub struct Blas {
    handle: sys::cublasLtHandle_t,
    stream: CUstream,
    workspace: Address,
    plans: HashMap<Key, Plan>,
}

/// All that the choice of algorithm depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    shape: ProductShape,
    has_bias: bool,
    /// Of `a`, `b`, `c` and `d`, in bytes.
    alignments: [u32; 4],
}

struct Plan {
    description: sys::cublasLtMatmulDesc_t,
    /// Of `a`, `b` and `d`.
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: the plan owns them. Neither call can fail on a valid handle.
        unsafe {
            let _ = result::destroy_matmul_desc(self.description);
            let _ = self.layouts.map(|layout| result::destroy_matrix_layout(layout));
        }
    }
}

/// `T` must be the attribute's type.
unsafe fn describe<T>(description: sys::cublasLtMatmulDesc_t, attribute: Described, value: T) -> Result<()> {
    // SAFETY: the library copies the value.
    Ok(unsafe {
        result::set_matmul_desc_attribute(description, attribute, from_ref(&value).cast(), size_of::<T>())
    }?)
}

/// Likewise.
unsafe fn prefer<T>(
    preference: sys::cublasLtMatmulPreference_t,
    attribute: Preferred,
    value: T,
) -> Result<()> {
    // SAFETY: the library copies the value.
    Ok(unsafe {
        result::set_matmul_pref_attribute(preference, attribute, from_ref(&value).cast(), size_of::<T>())
    }?)
}

fn layout(
    precision: Precision,
    (rows, cols): (usize, usize),
    is_transposed: bool,
    ld: usize,
) -> Result<sys::cublasLtMatrixLayout_t> {
    let (rows, cols) = if is_transposed { (cols, rows) } else { (rows, cols) };
    let kind = match precision {
        Precision::F32 => sys::cudaDataType::CUDA_R_32F,
        Precision::Bf16 => sys::cudaDataType::CUDA_R_16BF,
    };
    Ok(result::create_matrix_layout(kind, rows as u64, cols as u64, ld as i64)?)
}

impl Blas {
    pub fn new(stream: CUstream) -> Result<Self> {
        // SAFETY: the memory is only ever handed to the library.
        let workspace = unsafe { cudarc::driver::result::malloc_sync(WORKSPACE_BYTES) }?;
        Ok(Self { handle: result::create_handle()?, stream, workspace, plans: HashMap::new() })
    }

    fn plan(&self, Key { shape, alignments, .. }: Key, bias: Option<Address>) -> Result<Plan> {
        // Plain f32 sums: no TF32.
        let description = result::create_matmul_desc(
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cudaDataType::CUDA_R_32F,
        )?;
        let layouts @ [a, b, d] = [
            layout(shape.input, (shape.m, shape.k), shape.transposes_a, shape.lda)?,
            layout(shape.input, (shape.k, shape.n), shape.transposes_b, shape.ldb)?,
            layout(shape.output, (shape.m, shape.n), false, shape.ldd)?,
        ];
        let preference = result::create_matmul_pref()?;
        // SAFETY: each value has the type that cublasLt.h gives for its attribute.
        unsafe {
            // CUBLAS_OP_N is 0 and CUBLAS_OP_T is 1.
            describe(description, Described::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(shape.transposes_a))?;
            describe(description, Described::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(shape.transposes_b))?;
            if let Some(bias) = bias {
                let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
                describe(description, Described::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
                describe(description, Described::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
            }
            prefer(preference, Preferred::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
            // The other ways to split the depth add partial sums in bf16, or in place.
            let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
            prefer(preference, Preferred::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_f32)?;
            let operands = [
                Preferred::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                Preferred::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                Preferred::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                Preferred::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ];
            for (operand, alignment) in operands.into_iter().zip(alignments) {
                prefer(preference, operand, alignment)?;
            }
            let best = result::get_matmul_algo_heuristic(self.handle, description, a, b, d, d, preference);
            result::destroy_matmul_pref(preference)?;
            Ok(Plan { description, layouts, algorithm: best?.algo })
        }
    }

    /// The addresses must be valid for the product's shape.
    pub unsafe fn multiply(&mut self, Product { shape, alpha, a, b, c, d, bias }: Product) -> Result<()> {
        let (beta, c) = c.map_or((0f32, d), |c| (1.0, c));
        let alignments = [a, b, c, d].map(|address| 1 << address.trailing_zeros().min(8));
        let key = Key { shape, has_bias: bias.is_some(), alignments };
        if !self.plans.contains_key(&key) {
            if self.plans.len() == MOST_PLANS {
                self.plans.clear();
            }
            self.plans.insert(key, self.plan(key, bias)?);
        }
        let Plan { description, layouts: [a_layout, b_layout, d_layout], ref algorithm } = self.plans[&key];
        let place = |address: Address| address as *mut c_void;
        // SAFETY: the caller vouches for the addresses, and the plan was made for this shape.
        unsafe {
            bias.map_or(Ok(()), |bias| {
                describe(description, Described::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)
            })?;
            Ok(result::matmul(
                self.handle,
                description,
                from_ref(&alpha).cast(),
                from_ref(&beta).cast(),
                place(a),
                a_layout,
                place(b),
                b_layout,
                place(c),
                d_layout,
                place(d),
                d_layout,
                algorithm,
                place(self.workspace),
                WORKSPACE_BYTES,
                self.stream.cast(),
            )?)
        }
    }
}
