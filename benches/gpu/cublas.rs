//! cuBLAS, opened at run time so that nothing else in the project needs it.

use std::ffi::{c_int, c_void};

use iris::prelude::*;

use crate::driver::Card;
use crate::{Result, nvidia_library};

type Handle = *mut c_void;

/// `cublasGemmEx`.
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    *const f32, *const bf16, c_int, c_int, *const bf16, c_int, c_int,
    *const f32, *mut bf16, c_int, c_int, c_int, c_int,
) -> c_int;

const CUBLAS_OP_N: c_int = 0;
const CUDA_R_16BF: c_int = 14;
const CUBLAS_COMPUTE_32F: c_int = 68;
const CUBLAS_GEMM_DEFAULT: c_int = -1;

const NAMES: [&str; 2] = ["libcublas.so.13", "libcublas.so.12"];

pub struct Cublas {
    pub version: c_int,
    handle: Handle,
    gemm: Gemm,
}

impl Cublas {
    /// Opens the library, for work on the stream of `card`.
    pub fn open(card: &Card) -> Result<Self> {
        let library = nvidia_library::open(&NAMES)?;
        let (mut handle, mut version) = (std::ptr::null_mut(), 0);
        // SAFETY: the signatures are those of cublas_api.h.
        unsafe {
            let create = library.get::<unsafe extern "C" fn(*mut Handle) -> c_int>(b"cublasCreate_v2")?;
            let set_stream =
                library.get::<unsafe extern "C" fn(Handle, *mut c_void) -> c_int>(b"cublasSetStream_v2")?;
            let get_version =
                library.get::<unsafe extern "C" fn(Handle, *mut c_int) -> c_int>(b"cublasGetVersion_v2")?;
            check("cublasCreate", create(&raw mut handle))?;
            check("cublasSetStream", set_stream(handle, card.stream.cast()))?;
            check("cublasGetVersion", get_version(handle, &raw mut version))?;
            Ok(Self { version, handle, gemm: *library.get(b"cublasGemmEx")? })
        }
    }

    /// Queues `out = a × b`, with sums in `f32`.
    pub fn matmul(&self, a: &Buffer<bf16>, b: &Buffer<bf16>, out: &Buffer<bf16>) -> Result<()> {
        assert_eq!([a.rows(), a.cols(), b.cols()], [out.rows(), b.rows(), out.cols()]);
        let [m, n, k, a_stride, b_stride, out_stride] =
            [a.rows(), b.cols(), a.cols(), a.row_stride(), b.row_stride(), out.row_stride()]
                .map(|it| it as c_int);
        // cuBLAS is column-major, so it sees each matrix transposed, and must compute outᵀ = bᵀ × aᵀ.
        // SAFETY: the sizes and the strides are those of the buffers, and the heap outlives the stream's work.
        #[rustfmt::skip]
        let status = unsafe {
            (self.gemm)(
                self.handle, CUBLAS_OP_N, CUBLAS_OP_N, n, m, k,
                &1.0, b.as_ptr(), CUDA_R_16BF, b_stride, a.as_ptr(), CUDA_R_16BF, a_stride,
                &0.0, out.as_ptr(), CUDA_R_16BF, out_stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT,
            )
        };
        check("cublasGemmEx", status)
    }
}

fn check(call: &str, status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(format!("{call} gave status {status}").into()) }
}
