//! OpenBLAS, opened at run time so that nothing else in the project needs it.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::mem::ManuallyDrop;

use libloading::Library;

use crate::Result;

#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    c_int, c_int, c_int, c_int, c_int, c_int, f32, *const f32, c_int, *const f32, c_int, f32, *mut f32, c_int,
);

const ROW_MAJOR: c_int = 101;
const NO_TRANSPOSE: c_int = 111;

pub struct OpenBlas {
    /// Never closed, since its threads outlive any one use.
    library: ManuallyDrop<Library>,
    sgemm: Sgemm,
}

impl OpenBlas {
    /// Opens the library. Fails if it does not recognise the processor, since it would then not run its fastest kernel.
    pub fn open(threads: usize) -> Result<Self> {
        // SAFETY: the library's initialisers only detect the processor and start its threads, and the two
        // signatures are those of cblas.h.
        let blas = unsafe {
            let library =
                Library::new("libopenblas.so.0").map_err(|error| format!("{error}: install OpenBLAS"))?;
            library.get::<unsafe extern "C" fn(c_int)>("openblas_set_num_threads")?(threads.try_into()?);
            Self { sgemm: *library.get("cblas_sgemm")?, library: ManuallyDrop::new(library) }
        };
        let best: &[_] = match () {
            () if is_x86_feature_detected!("avx512vl") => &["SkylakeX", "Cooperlake", "SapphireRapids"],
            () if is_x86_feature_detected!("avx2") => &["Haswell", "Zen"],
            () => return Ok(blas),
        };
        let kernel = blas.text("openblas_get_corename")?;
        if !best.contains(&&*kernel) {
            return Err(
                format!("OpenBLAS chose its {kernel} kernel; set OPENBLAS_CORETYPE={}", best[0]).into()
            );
        }
        Ok(blas)
    }

    /// The library's version, and the kernel that it chose.
    pub fn describe(&self) -> Result<String> {
        self.text("openblas_get_config")
    }

    fn text(&self, function: &str) -> Result<String> {
        // SAFETY: both callers name a function that takes nothing and gives a static string.
        let text = unsafe {
            CStr::from_ptr(self.library.get::<unsafe extern "C" fn() -> *const c_char>(function)?())
        };
        Ok(text.to_string_lossy().into())
    }

    /// Sets `out` to `a × b`, where `a` has `depth` columns.
    pub fn multiply(&self, a: &[Cell<f32>], b: &[Cell<f32>], out: &[Cell<f32>], depth: usize) {
        let (rows, cols) = (a.len() / depth, b.len() / depth);
        assert_eq!(out.len(), rows * cols);
        let [m, n, k] = [rows, cols, depth].map(|size| c_int::try_from(size).expect("a size fits an int"));
        let (a, b, out) = (a.as_ptr().cast(), b.as_ptr().cast(), out.as_ptr() as *mut f32);
        // SAFETY: the three slices have these sizes, and are cells.
        unsafe { (self.sgemm)(ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, m, n, k, 1.0, a, k, b, n, 0.0, out, n) }
    }
}
