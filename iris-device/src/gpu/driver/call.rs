//! The macros that call a vendor's library.
//!
//! Each gives a [`Call`](super::Call), and rustc checks the arguments against the vendor's bindings. If the first
//! argument is the word `out`, the macro passes a variable's address there and gives what the driver wrote to it.

/// Calls a function of libcuda.
macro_rules! cuda {
    ($function:ident(out $(, $argument:expr)*)) => {{
        let mut out = Default::default();
        cuda!($function(&mut out $(, $argument)*)).map(|()| out)
    }};
    ($function:ident($($argument:expr),*)) => {{
        use $crate::gpu::driver::{check, cuda};
        // SAFETY: the arguments are those that cuda.h asks for: pointers to live values of the right size, and
        // handles and addresses that the caller of the `Driver` vouches for.
        let code = unsafe { cuda::sys::$function($($argument),*) };
        check(stringify!($function), code as u32, || cuda::describe(code))
    }};
}

/// Calls a function of libamdhip64. It has the type that hip-sys declares, and is looked up at its first call.
#[cfg(feature = "hip")]
macro_rules! hip {
    (@inferred $argument:expr) => { _ };
    ($function:ident(out $(, $argument:expr)*)) => {{
        let mut out = Default::default();
        hip!($function(&mut out $(, $argument)*)).map(|()| out)
    }};
    ($function:ident($($argument:expr),*)) => {{
        use $crate::gpu::driver::{check, hip};
        static SYMBOL: hip::Symbol = hip::Symbol::new(stringify!($function));
        let binding = || -> unsafe extern "C" fn($(hip!(@inferred $argument)),*) -> _ { hip::sys::$function };
        // SAFETY: the binding has the symbol's name. The arguments are those that hip_runtime_api.h asks for: pointers
        // to live values of the right size, and handles and addresses that the caller of the `Driver` vouches for.
        let code = unsafe {
            match SYMBOL.typed_as(binding) {
                Some(function) => function($($argument),*),
                None => hip::NO_SUCH_FUNCTION,
            }
        };
        check(stringify!($function), code, || hip::describe(code))
    }};
}

/// Evaluates the first expression if `$driver` is CUDA's, and the second if it is HIP's. The names in that vendor's
/// module `constants` are in scope.
macro_rules! by_vendor {
    ($driver:expr, $cuda:expr, $hip:expr) => {
        match $driver.kind {
            #[cfg(feature = "hip")]
            $crate::kind::DeviceKind::Hip => {
                #[allow(unused_imports)]
                use $crate::gpu::driver::hip::{self, constants::*};
                $hip
            }
            _ => {
                #[allow(unused_imports)]
                use $crate::gpu::driver::cuda::{self, constants::*};
                $cuda
            }
        }
    };
}

/// `call!(driver, cuFunction | hipFunction(arguments))` calls whichever of the two functions `driver` has. The value
/// of `out` is cast to the type that the caller expects, since the vendors' handles are different types.
macro_rules! call {
    ($driver:expr, $cuda:ident | $hip:ident(out $($arguments:tt)*)) => {
        by_vendor!(
            $driver,
            cuda!($cuda(out $($arguments)*)).map(|out| out as _),
            hip!($hip(out $($arguments)*)).map(|out| out as _)
        )
    };
    ($driver:expr, $cuda:ident | $hip:ident $arguments:tt) => {
        by_vendor!($driver, cuda!($cuda $arguments), hip!($hip $arguments))
    };
}

/// Declares functions that no bindings have. Each is looked up in `$library` at its first call, and gives `$missing`
/// if the library lacks it. Its signature must be that of the vendor's header.
macro_rules! declare {
    ($library:ident: $(fn $name:ident($($parameter:ident: $type:ty),*) -> $result:ty = $missing:expr;)*) => {$(
        #[allow(non_snake_case)]
        pub unsafe fn $name($($parameter: $type),*) -> $result {
            static FUNCTION: std::sync::LazyLock<Option<unsafe extern "C" fn($($type),*) -> $result>> =
                // SAFETY: the declaration has the header's signature.
                std::sync::LazyLock::new(|| unsafe { $library.as_ref().ok()?.function(stringify!($name)) });
            // SAFETY: the caller vouches for the arguments.
            FUNCTION.map_or($missing, |function| unsafe { function($($parameter),*) })
        }
    )*};
}
