//! Structs of numbers as the arguments of kernels.

/// Lets the host pass a struct to a kernel by value. It compiles only if every field converts to an integer.
macro_rules! record_of_numbers {
    ($name:ident { $($field:ident),* }) => {
        iris::kernel::record!([] $name { $($field),* });

        // SAFETY: the value is only numbers, so it holds no view that could outlive its launch.
        unsafe impl iris::kernel::Argument<$name> for $name {
            #[inline]
            fn bind(&self, _: &impl iris::kernel::Queue, _: iris::kernel::Binding) -> iris::Result<$name> {
                $(let _ = u64::try_from(self.$field);)*
                Ok(*self)
            }
        }
    };
}
pub(super) use record_of_numbers;
