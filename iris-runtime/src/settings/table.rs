//! The macro that declares each setting in one place.

/// Declares the struct, its `Default`, a chaining setter for each field, and the conversions from and to variables.
///
/// After its field and default, a setting names its variable, the function that parses the variable's text,
/// the function that prints the field, and the setter with its parameter's type and how to convert that.
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        pub struct Settings {$(
            $(#[$doc:meta])*
            $field:ident: $ty:ty = $default:expr;
            $variable:literal, $parse:expr, $show:expr;
            $setter:ident($parameter:ty) $(=> $convert:expr)?;
        )*}
    ) => {
        $(#[$attribute])*
        pub struct Settings {
            $($(#[$doc])* pub $field: $ty,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl Settings {
            $(
                #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
                #[must_use]
                pub fn $setter(self, $field: $parameter) -> Self {
                    Self { $field: $($convert)?($field.into()), ..self }
                }
            )*

            fn with_variables(mut self, lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
                $(if let Some(value) = lookup($variable).and_then(Value::new) {
                    self.$field = $parse(&value).map_err(|problem| value.error($variable, problem))?;
                })*
                Ok(self)
            }

            /// Each variable with its value here, as one would type it. An unset one is empty.
            #[doc(hidden)]
            pub fn variables(&self) -> Vec<(&'static str, String)> {
                vec![$(($variable, $show(&self.$field)),)*]
            }
        }
    };
}

pub(super) use settings;
