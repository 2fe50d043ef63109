//! Cache modifiers. They are spelled as in Triton and PTX.

use std::fmt;
use std::str::FromStr;

/// How a load uses the caches. A hint: it never changes a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LoadCache {
    /// No modifier.
    #[default]
    Default,
    /// `.ca`: cache at all levels.
    All,
    /// `.cg`: cache in L2 and below, not in L1.
    Global,
    /// `.cs`: the data is likely to be read once.
    Streaming,
    /// `.cv`: fetch again, whatever is cached.
    Volatile,
}

/// How a store uses the caches. A hint: it never changes a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StoreCache {
    /// No modifier.
    #[default]
    Default,
    /// `.wb`: write back at all coherent levels.
    WriteBack,
    /// `.cg`: cache in L2 and below, not in L1.
    Global,
    /// `.cs`: the data is unlikely to be read again soon.
    Streaming,
    /// `.wt`: write through to memory.
    WriteThrough,
}

/// Text that names no cache modifier for the kind of access it was given for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{given:?} is {mistake}: a {access} takes {choices}, or \"\" for the default")]
pub struct ParseCacheError {
    given: String,
    mistake: &'static str,
    access: &'static str,
    choices: String,
}

macro_rules! spellings {
    ($cache:ident for $access:literal, $other:ident is $misplaced:literal: $($variant:ident $text:literal)*) => {
        impl $cache {
            /// Every modifier, the default first.
            pub const ALL: &[Self] = &[Self::Default, $(Self::$variant),*];

            /// Its spelling, such as `.cg`. The default's is empty.
            pub const fn name(self) -> &'static str {
                match self {
                    Self::Default => "",
                    $(Self::$variant => $text,)*
                }
            }

            fn spelled(text: &str) -> Option<Self> {
                let text = text.trim().to_ascii_lowercase();
                match text.as_str() {
                    "" | "default" => Some(Self::Default),
                    $(text if text == $text || text == &$text[1..] => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for $cache {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        /// Takes the spelling with or without its dot, in any case and with spaces around it.
        impl FromStr for $cache {
            type Err = ParseCacheError;

            fn from_str(text: &str) -> Result<Self, ParseCacheError> {
                Self::spelled(text).ok_or_else(|| ParseCacheError {
                    given: text.into(),
                    mistake: if $other::spelled(text).is_some() { $misplaced } else { "not a cache modifier" },
                    access: $access,
                    choices: [$($text),*].join(", "),
                })
            }
        }
    };
}

spellings! {
    LoadCache for "load", StoreCache is "a cache modifier for stores, not for loads":
    All ".ca" Global ".cg" Streaming ".cs" Volatile ".cv"
}
spellings! {
    StoreCache for "store", LoadCache is "a cache modifier for loads, not for stores":
    WriteBack ".wb" Global ".cg" Streaming ".cs" WriteThrough ".wt"
}
