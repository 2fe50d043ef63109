//! Traces the launches of a process whose driver is the virtual GPU.

use std::ffi::CStr;

use libloading::Library;

/// The two calls that the virtual GPU has beside those of a driver. Both end the process if they fail.
pub struct Tracer {
    start: extern "C" fn() -> u32,
    end: unsafe extern "C" fn(*mut u8, usize) -> u32,
}

impl Tracer {
    pub fn open() -> Result<Self, libloading::Error> {
        // SAFETY: the library has no initialisers, it is never closed, and these are the signatures of its functions.
        unsafe {
            let library = std::mem::ManuallyDrop::new(Library::new("libcuda.so")?);
            Ok(Self {
                start: *library.get(b"virtualGpuStartTrace")?,
                end: *library.get(b"virtualGpuEndTrace")?,
            })
        }
    }

    /// No stream may have work left, here and at the end.
    pub fn start(&self) {
        (self.start)();
    }

    /// Gives the summary as JSON.
    pub fn end(&self) -> String {
        let mut json = [0; 1024];
        // SAFETY: the buffer has the given length.
        unsafe { (self.end)(json.as_mut_ptr(), json.len()) };
        CStr::from_bytes_until_nul(&json).expect("the text ends with a zero").to_string_lossy().into()
    }
}
