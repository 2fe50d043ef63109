//! Mistakes that the `reference` device must report, each with a corrected version that it must accept.

mod flags;
mod hosts;
mod packets;
mod programs;
mod scale;
mod signals;
mod streams;
mod trial;

/// The files in which a comment such as `// @put` names a line, for the reports that tests expect.
const SOURCES: [(&str, &str); 6] = [
    ("tests/races/flags.rs", include_str!("flags.rs")),
    ("tests/races/hosts.rs", include_str!("hosts.rs")),
    ("tests/races/packets.rs", include_str!("packets.rs")),
    ("tests/races/programs.rs", include_str!("programs.rs")),
    ("tests/races/signals.rs", include_str!("signals.rs")),
    ("tests/races/streams.rs", include_str!("streams.rs")),
];
