//! The calls of NVIDIA's driver with which the peers' work is queued on Iris's own stream.

use std::ffi::{CStr, c_void};
use std::fmt;

use iris::device::cudarc::driver::result;
use iris::device::cudarc::driver::sys::{self, CUdevice_attribute::*, CUjit_option::*};
use iris::prelude::*;

use crate::Result;

/// The GPU of a context on `cuda`. Iris has left the driver's context for it bound to this thread.
pub struct Card {
    name: String,
    /// 90 for compute capability 9.0.
    pub capability: i32,
    pub multiprocessors: usize,
    pub stream: sys::CUstream,
}

/// A loaded kernel, with the size of its blocks.
#[derive(Clone, Copy)]
pub struct Function {
    handle: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
}

/// Room for any argument of a kernel. The driver copies as many of its first bytes as the parameter has.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct Argument([u64; 16]);

impl From<usize> for Argument {
    fn from(value: usize) -> Self {
        Self(std::array::from_fn(|index| if index == 0 { value as u64 } else { 0 }))
    }
}

impl Card {
    pub fn new(ctx: &Context) -> Result<Self> {
        let stream = ctx.default_stream().as_raw().ok_or("cuda has no raw stream")?.cast();
        let mut device = 0;
        // SAFETY: the call writes one handle.
        unsafe { sys::cuCtxGetDevice(&raw mut device) }.result()?;
        // SAFETY: the driver has just given this device.
        let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        Ok(Self {
            name: result::device::get_name(device)?,
            capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.try_into()?,
            stream,
        })
    }

    /// Loads the kernel `name` from PTX or a cubin. Gives `None` if it needs more shared memory than the card has.
    pub fn load(
        &self,
        code: &[u8],
        name: &CStr,
        threads: u32,
        shared_bytes: u32,
    ) -> Result<Option<Function>> {
        let (image, mut module, mut log) = ([code, &[0]].concat(), std::ptr::null_mut(), [0_u8; 4096]);
        // The options with which Iris loads its own kernels.
        let mut options =
            [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_GENERATE_LINE_INFO];
        let mut values = [log.as_mut_ptr().cast(), log.len() as _, std::ptr::without_provenance_mut(1)];
        // SAFETY: the image is a cubin or a C string, and each option has its value.
        let status = unsafe {
            sys::cuModuleLoadDataEx(
                &raw mut module,
                image.as_ptr().cast(),
                3,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        let log = CStr::from_bytes_until_nul(&log)?.to_string_lossy();
        status.result().map_err(|error| format!("the driver cannot load {name:?}: {error} {log}"))?;
        // SAFETY: the module is never unloaded.
        let handle = unsafe { result::module::get_function(module, name.into()) }?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the driver has just given this function.
        match unsafe { sys::cuFuncSetAttribute(handle, limit, shared_bytes.try_into()?) } {
            sys::CUresult::CUDA_ERROR_INVALID_VALUE => Ok(None),
            status => Ok(status.result().map(|()| Some(Function { handle, threads, shared_bytes }))?),
        }
    }

    /// # Safety
    ///
    /// `arguments` must point to the function's arguments, and its accesses must stay in memory that outlives the launch.
    pub unsafe fn launch(
        &self,
        function: Function,
        grid: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let Function { handle, threads, shared_bytes } = function;
        let (grid, block) = ((grid[0], grid[1], 1), (threads, 1, 1));
        // SAFETY: the caller vouches for the arguments.
        Ok(unsafe { result::launch_kernel(handle, grid, block, shared_bytes, self.stream, arguments) }?)
    }

    pub fn copy<T: Element>(&self, src: &Buffer<T>, dst: &Buffer<T>) -> Result<()> {
        assert!(src.len() == dst.len() && src.is_contiguous() && dst.is_contiguous());
        let bytes = src.len() * size_of::<T>();
        // SAFETY: both buffers have that many bytes, and the heap outlives the stream's work.
        Ok(unsafe {
            result::memcpy_dtod_async(dst.as_ptr() as u64, src.as_ptr() as u64, bytes, self.stream)
        }?)
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, sm_{}, {} multiprocessors", self.name, self.capability, self.multiprocessors)
    }
}

/// A tensor map of `matrix`, as Triton's launcher makes one. `swizzle` is a value of the driver's `CUtensorMapSwizzle`.
pub fn tensor_map(matrix: &Buffer<bf16>, [box_rows, box_cols]: [u32; 2], swizzle: usize) -> Result<Argument> {
    use sys::CUtensorMapSwizzle::*;
    let swizzles = [
        CU_TENSOR_MAP_SWIZZLE_NONE,
        CU_TENSOR_MAP_SWIZZLE_32B,
        CU_TENSOR_MAP_SWIZZLE_64B,
        CU_TENSOR_MAP_SWIZZLE_128B,
    ];
    let mut map = Argument::from(0);
    // SAFETY: an `Argument` has a map's size and alignment, and each array has the length that two dimensions need.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            (&raw mut map).cast(),
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2,
            matrix.as_ptr().cast(),
            [matrix.cols() as u64, matrix.rows() as u64].as_ptr(),
            [(matrix.row_stride() * size_of::<bf16>()) as u64].as_ptr(),
            [box_cols, box_rows].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            *swizzles.get(swizzle).ok_or("Triton asks for an unknown swizzle")?,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        .result()?;
        Ok(map)
    }
}
