//! What `.target` names.

use std::fmt;

/// The cards that a module is written for.
#[derive(Clone, Copy, Default)]
pub struct Target {
    /// The compute capability, such as 90 for sm_90.
    pub capability: u32,
    pub reach: Reach,
}

/// Which later cards can run a module too.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Reach {
    #[default]
    All,
    /// The suffix `f`: those with the same major number.
    Family,
    /// The suffix `a`: none.
    None,
}

impl Target {
    /// The target called `name`, such as `sm_90a`.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.strip_prefix("sm_")?;
        let mut reaches = [Reach::None, Reach::Family, Reach::All].into_iter();
        reaches.find_map(|reach| {
            Some(Self { capability: name.strip_suffix(reach.suffix())?.parse().ok()?, reach })
        })
    }

    pub fn runs_on(self, capability: u32) -> bool {
        match self.reach {
            Reach::All => self.capability <= capability,
            Reach::Family => self.capability <= capability && self.capability / 10 == capability / 10,
            Reach::None => self.capability == capability,
        }
    }
}

impl Reach {
    fn suffix(self) -> &'static str {
        match self {
            Self::All => "",
            Self::Family => "f",
            Self::None => "a",
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}{}", self.capability, self.reach.suffix())
    }
}
