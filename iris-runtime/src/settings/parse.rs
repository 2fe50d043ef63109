//! Parses and prints values as people type them. Each error says what a valid value looks like.
//!
//! What a `show_` function prints parses back to the same value.

use std::ffi::OsString;
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use iris_compiler::Target;
use iris_ir::abi::MAX_WORLD_SIZE;
use iris_observe::log::RankFilter;
use iris_observe::timeline::AnnotationLevel;
use itertools::Itertools;

use super::Error;

const MAX_THREADS: usize = 4096;
const MAX_HEAP_SIZE: usize = 16 << 40;
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// A variable's value. It dereferences to its trimmed text. Only a path uses the raw bytes, which need not be UTF-8.
pub(super) struct Value {
    raw: OsString,
    text: String,
}

impl Value {
    /// `None` for a blank value, which counts as unset.
    pub fn new(raw: OsString) -> Option<Self> {
        (!raw.as_encoded_bytes().trim_ascii().is_empty())
            .then(|| Self { text: raw.to_string_lossy().into(), raw })
    }

    pub fn error(&self, variable: &'static str, problem: String) -> Error {
        Error { variable, value: self.text.chars().take(200).collect(), problem }
    }
}

impl Deref for Value {
    type Target = str;

    fn deref(&self) -> &str {
        self.text.trim()
    }
}

pub(super) fn named<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

pub(super) fn optional<T: FromStr<Err: Display>>(text: &str) -> Result<Option<T>, String> {
    named(text).map(Some)
}

pub(super) fn show_optional(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

/// A number of bytes: `4096`, `512M`, `1.5 GiB`. `K`, `M`, `G` and `T` are powers of 1,024, as `KiB` and so on
/// are; `KB`, `MB`, `GB` and `TB` are powers of 1,000. Letter case does not matter.
///
/// ```
/// assert_eq!(iris_runtime::settings::parse_size("512M"), Ok(512 << 20));
/// ```
pub fn size(text: &str) -> Result<usize, String> {
    let mut text = text.trim().to_ascii_lowercase();
    if text.ends_with(['k', 'm', 'g', 't', 'p', 'e']) {
        text.push('i');
    }
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| isize::try_from(size.as_u64()).ok());
    bytes.map(|bytes| bytes as usize).ok_or_else(|| {
        "expected a size such as 4096, 512M or 2GiB (K, M, G and T are powers of 1024, as are KiB to TiB; KB to \
         TB are powers of 1000)"
            .into()
    })
}

pub(super) fn show_size(&bytes: &usize) -> String {
    let step = (bytes.trailing_zeros() / 10).min(4);
    format!("{}{}", bytes >> (10 * step), ["", "KiB", "MiB", "GiB", "TiB"][step as usize])
}

pub(super) fn heap_size(text: &str) -> Result<usize, String> {
    match size(text)? {
        bytes @ 1..=MAX_HEAP_SIZE => Ok(bytes),
        _ => Err(format!("a heap holds between 1 byte and {}", show_size(&MAX_HEAP_SIZE))),
    }
}

pub(super) fn cache_size(text: &str) -> Result<usize, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(usize::MAX);
    }
    let problem = "expected a size above zero, or `off` for no limit. IRIS_CACHE_DIR=off keeps no kernels";
    Some(size(text)?).filter(|&bytes| bytes != 0).ok_or_else(|| problem.into())
}

pub(super) fn show_cache_size(bytes: &usize) -> String {
    if *bytes == usize::MAX { "off".into() } else { show_size(bytes) }
}

/// A length of time: `500ms`, `30s`, `2h`. A bare number is seconds, and letter case does not matter.
pub fn time(text: &str) -> Result<Duration, String> {
    // The text is lowercased, since humantime would read `5M` as months.
    let time = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    };
    time.ok_or_else(|| "expected a time such as 500ms, 30s or 2h (a bare number is seconds)".into())
}

pub(crate) fn timeout(text: &str) -> Result<Duration, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(Duration::MAX);
    }
    time(text).ok().filter(|time| !time.is_zero() && *time <= MAX_TIMEOUT).ok_or_else(|| {
        "expected a time above zero and up to 365 days, such as 500ms, 30s or 2h (a bare number is seconds), or \
         `off` for no limit"
            .into()
    })
}

pub(super) fn show_timeout(&time: &Duration) -> String {
    if time == Duration::MAX { "off".into() } else { humantime::format_duration(time).to_string() }
}

pub(super) fn threads(text: &str) -> Result<Option<NonZeroUsize>, String> {
    let threads = text.parse().ok().filter(|threads: &NonZeroUsize| threads.get() <= MAX_THREADS);
    threads.map(Some).ok_or_else(|| format!("expected a number of threads from 1 to {MAX_THREADS}"))
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    match &*text.to_ascii_lowercase() {
        "on" | "1" | "true" | "yes" => Ok(true),
        "off" | "0" | "false" | "no" => Ok(false),
        _ => Err("expected on or off (or 1 or 0, true or false, yes or no)".into()),
    }
}

pub(super) fn show_switch(&is_on: &bool) -> String {
    if is_on { "on" } else { "off" }.into()
}

pub(super) fn path(value: &Value) -> Result<Option<PathBuf>, String> {
    Ok(Some(value.raw.clone().into()))
}

/// Any spelling of `off` gives `None`. A spelling of `on` is an error, because it does not say where.
pub(super) fn path_or_off(value: &Value) -> Result<Option<PathBuf>, String> {
    let text: &str = value;
    match switch(text) {
        Ok(true) => {
            Err(format!("expected a path, or `off`. If `{text}` is meant as a path, write `./{text}`"))
        }
        Ok(false) => Ok(None),
        Err(_) => path(value),
    }
}

pub(super) fn show_path(path: &Option<PathBuf>) -> String {
    show_optional(&path.as_ref().map(|path| path.display()))
}

/// For a path whose default is not `None`.
pub(super) fn show_path_or_off(path: &Option<PathBuf>) -> String {
    if path.is_some() { show_path(path) } else { "off".into() }
}

pub(super) fn annotation_level(text: &str) -> Result<AnnotationLevel, String> {
    match text {
        "0" => Ok(AnnotationLevel::Basic),
        "1" => Ok(AnnotationLevel::Detailed),
        _ => {
            Err("the levels are 0 (compact names) and 1 (metadata, and each remote operation and wait)"
                .into())
        }
    }
}

pub(super) fn targets(text: &str) -> Result<Vec<Target>, String> {
    let names = text.split([',', ' ']).filter(|name| !name.is_empty());
    names.map(named).process_results(|targets| targets.unique().collect())
}

pub(super) fn show_targets(targets: &[Target]) -> String {
    targets.iter().join(",")
}

pub(super) fn ranks(text: &str) -> Result<RankFilter, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(RankFilter::All);
    }
    let rank = |text: &str| text.trim().parse().ok().filter(|rank| *rank < MAX_WORLD_SIZE);
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(rank(first)?..=rank(last)?).filter(|range| !range.is_empty())
    };
    let ranges: Option<Vec<_>> = text.split(',').filter(|item| !item.trim().is_empty()).map(range).collect();
    ranges
        .map(|ranges| RankFilter::Only(ranges.into_iter().flatten().collect()))
        .ok_or_else(|| format!("expected `all`, or ranks below {MAX_WORLD_SIZE} such as `0` or `0,4-7`"))
}
