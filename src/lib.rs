//! Tile kernels in Rust that read and write the memory of other GPUs.
//!
//! Mark a function [`#[iris_kernel]`](iris_kernel), write it with the types and functions of [`lang`], and launch it
//! on the [`Context`] that [`init`] gives each rank. [`kernels`] has the ready-made ones. The manual is in the
//! repository's `docs` folder.

pub use iris_kernels as kernels;
pub use iris_runtime::*;

/// What a program that writes and launches kernels needs: `use iris::prelude::*;`.
pub mod prelude {
    pub use iris_kernels::{
        Algorithm, Caching, Group, Groups, Matmul, MatmulWorkspace, Members, PartialSums, Protocol, ReduceOp,
        Reducible, Split, Transfers,
    };
    pub use iris_runtime::prelude::*;
}

/// The manual's programs, run as tests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident $file:literal)*) => {$(
            #[doc = include_str!(concat!("../", $file, ".md"))]
            struct $page;
        )*};
    }

    pages! {
        Readme "README"
        Autotune "docs/autotune"
        Collectives "docs/collectives"
        Compiler "docs/compiler"
        Devices "docs/devices"
        HostApi "docs/host-api"
        Language "docs/language"
        Logging "docs/logging"
        Matmul "docs/matmul"
        MultiHost "docs/multi-host"
        Porting "docs/porting"
        Settings "docs/settings"
        Timeline "docs/timeline"
    }
}
