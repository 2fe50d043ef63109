//! Corrects the times of a host's events for the drift between its clock and the first host's.

use super::export::Json;

/// One comparison of this host's clock with the first host's.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClockReading {
    /// The first host's time.
    pub at: u64,
    /// The first host's time minus this host's.
    pub offset: i64,
}

/// Appends a line of a trace to `out`, with its times corrected. They were written with the `first` reading's offset,
/// and the true offset is interpolated linearly between the two readings.
pub fn correct_drift(line: &[u8], [first, last]: [ClockReading; 2], out: &mut Vec<u8>) {
    let mut json = Json(std::mem::take(out));
    let corrected = |time: u64| {
        let elapsed = i128::from(time) - i128::from(first.at);
        let drift =
            i128::from(last.offset - first.offset) * elapsed / i128::from((last.at - first.at).max(1));
        time.saturating_add_signed(drift as i64)
    };
    // The times follow `ph`, `pid` and `tid`, so no comma of a user's text can come before them.
    let (head, mut rest) = line.split_at((0..line.len()).filter(|&at| line[at] == b',').nth(3).unwrap_or(0));
    json.0.extend_from_slice(head);
    if let Some(start) = take_time(&mut rest, br#","ts":"#) {
        json.time("ts", corrected(start));
        if let Some(length) = take_time(&mut rest, br#","dur":"#) {
            json.time("dur", corrected(start + length).saturating_sub(corrected(start)));
        }
    }
    json.0.extend_from_slice(rest);
    json.0.push(b'\n');
    *out = json.0;
}

/// If `text` starts with `key`, removes the key and its time, and returns the time in nanoseconds. It relies on the
/// three decimals that [`Json::time`] always writes.
fn take_time(text: &mut &[u8], key: &[u8]) -> Option<u64> {
    let value = text.strip_prefix(key)?;
    let (number, rest) = value.split_at(value.iter().position(|byte| b",}".contains(byte))?);
    let time = str::from_utf8(number).ok()?.replace('.', "").parse().ok()?;
    *text = rest;
    Some(time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_move_by_their_share_of_the_drift_and_nothing_else_changes() {
        let readings =
            [ClockReading { at: 1_000_000, offset: -50 }, ClockReading { at: 5_000_000, offset: -450 }];
        let text = r#",{"ph":"M","pid":7,"tid":0,"name":",\"ts\":1.000","args":{"ts":2000.000}}"#;
        for (line, corrected) in [
            (r#",{"ph":"E","pid":7,"tid":1,"ts":5000.000}"#, r#",{"ph":"E","pid":7,"tid":1,"ts":4999.600}"#),
            (
                r#",{"ph":"X","pid":7,"tid":1,"ts":2000.000,"dur":1000.000}"#,
                r#",{"ph":"X","pid":7,"tid":1,"ts":1999.900,"dur":999.900}"#,
            ),
            (text, text),
        ] {
            let mut out = Vec::new();
            correct_drift(line.as_bytes(), readings, &mut out);
            assert_eq!(String::from_utf8(out).unwrap(), format!("{corrected}\n"));
        }
    }
}
