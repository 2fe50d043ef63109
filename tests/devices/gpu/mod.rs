//! `cuda` and `hip` against the virtual GPU, which ends the process if a call breaks a rule of the driver. The tests that
//! need none of its settings also run on a real card.

/// Makes a test of each function for each vendor. They use the virtual GPU that cargo builds beside them.
macro_rules! for_each_vendor {
    ($($test:ident),* $(,)?) => {
        for_each_vendor!(@module cuda_mock_needs_cargo Cuda $($test)*);
        #[cfg(feature = "hip")]
        for_each_vendor!(@module hip_mock_needs_cargo Hip $($test)*);
    };
    (@module $module:ident $device:ident $($test:ident)*) => {
        mod $module {$(
            #[test]
            fn $test() {
                let name = concat!(module_path!(), "::", stringify!($test));
                super::$test(crate::support::Child::new(name, iris::DeviceKind::$device).mocked());
            }
        )*}
    };
}

/// Makes a test of each function for a real card, which shows whether the virtual GPU's rules are the driver's.
macro_rules! on_a_card {
    ($($test:ident),* $(,)?) => {
        mod cuda_card {$(
            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn $test() {
                let name = concat!(module_path!(), "::", stringify!($test));
                super::$test(crate::support::Child::new(name, iris::DeviceKind::Cuda));
            }
        )*}
    };
}

mod execution;
mod graph;
mod heaps;
mod launches;
mod library;
mod mistakes;
mod start;
mod tracer;
mod waiting;
