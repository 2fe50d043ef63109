//! The values of `--dtype`, and the Rust types that they name.

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Dtype {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

/// Evaluates `$body` with `$T` as the type that `$dtype` names.
macro_rules! with_dtype {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_dtype!($dtype, $T, $body, I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64,
            F16 iris::f16, Bf16 iris::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::cli::dtype::Dtype::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(super) use with_dtype;

impl Dtype {
    pub fn bytes(self) -> usize {
        with_dtype!(self, T => size_of::<T>())
    }
}
