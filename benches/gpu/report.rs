//! Checks and times one piece of work, prints its table, and keeps the verdicts on the aims for the end.

use std::process::ExitCode;

use iris::DeviceKind;

use crate::driver::Card;
use crate::timing::{Clock, Contender, Timer};
use crate::{Peer, Result};

/// How Iris's speed must compare with a peer's.
#[derive(Clone, Copy)]
pub enum Aim {
    AtLeast(f64),
    Ahead,
    /// Its time is at most this many times the peer's.
    TimeWithin(f64),
}

impl Aim {
    /// Given Iris's speed over the peer's, says whether the aim is met, and describes it.
    fn judge(self, speed: f64) -> (bool, String) {
        match self {
            Self::AtLeast(least) => (speed >= least, format!("{speed:.2} of its speed; the aim is {least}")),
            Self::Ahead => (speed > 1.0, format!("{speed:.2} of its speed; the aim is over 1")),
            Self::TimeWithin(most) => {
                (1.0 / speed <= most, format!("{:.2} of its time; the aim is {most}", 1.0 / speed))
            }
        }
    }
}

/// Another library's way of doing the work.
pub struct Rival<'a> {
    pub name: &'static str,
    pub contender: Peer<Contender<'a>>,
    pub aim: Option<Aim>,
}

/// One piece of work, and all the ways of doing it.
pub struct Contest<'a> {
    pub title: String,
    pub clock: Clock,
    /// The unit of a rate, and the amount of work in that unit times seconds.
    pub work: (&'static str, f64),
    /// The way of Iris's that the aims are for.
    pub iris: Contender<'a>,
    /// Iris's other ways, for comparison.
    pub others: Vec<Contender<'a>>,
    pub rivals: Vec<Rival<'a>>,
    /// Overwrites the result with values that [`Self::check`] refuses.
    pub poison: &'a dyn Fn() -> Result<()>,
    pub check: &'a dyn Fn() -> Result<()>,
}

pub struct Report {
    /// Why the aims do not apply to this device, if they do not.
    caveat: Option<&'static str>,
    is_virtual: bool,
    verdicts: Vec<String>,
    /// Whether an aim was missed, or had no peer to be judged by.
    has_shortfall: bool,
    failures: Vec<String>,
}

impl Report {
    pub fn new(device: DeviceKind, card: Option<&Card>, is_virtual: bool) -> Self {
        let caveat = match card {
            _ if is_virtual => Some("This is the virtual GPU, with tiny sizes. ITS TIMES MEAN NOTHING."),
            Some(card) if card.capability == 90 => None,
            _ => Some("The aims are for an H100, so on this device they do not affect the exit status."),
        };
        println!("Device: {}", card.map_or(device.to_string(), Card::to_string));
        caveat.inspect(|caveat| println!("{caveat}"));
        Self { caveat, is_virtual, verdicts: Vec::new(), has_shortfall: false, failures: Vec::new() }
    }

    pub fn fail(&mut self, failure: String) {
        println!("FAILED: {failure}");
        self.failures.push(failure);
    }

    pub fn run(&mut self, timer: &Timer, contest: &Contest) -> Result<()> {
        let Contest { title, work: (unit, work), .. } = contest;
        let rivals = contest.rivals.iter().filter_map(|rival| rival.contender.as_ref().ok());
        let mut contenders = Vec::new();
        for contender in [&contest.iris].into_iter().chain(&contest.others).chain(rivals) {
            (contest.poison)()?;
            match (contender.queue)().and_then(|()| (contest.check)()) {
                Ok(()) => contenders.push(contender),
                Err(error) => self.fail(format!("{title}, {}: {error}", contender.name)),
            }
        }
        let times = timer.compare(&contenders, contest.clock)?;
        println!("\n| {title} | Median, µs | Quartiles | {unit} |\n|---|---|---|---|");
        for (contender, time) in contenders.iter().zip(&times) {
            let [low, median, high] = [time.low, time.median, time.high].map(|seconds| seconds * 1e6);
            println!(
                "| {} | {median:.2} | {low:.2} to {high:.2} | {:.1} |",
                contender.name,
                work / time.median
            );
        }

        let seconds = |wanted: &Contender| {
            let index = contenders.iter().position(|&contender| std::ptr::eq(contender, wanted));
            index.map(|index| times[index].median).ok_or(format!("{} failed", wanted.name))
        };
        for Rival { name, contender, aim } in &contest.rivals {
            let theirs =
                contender.as_ref().map_err(|reason| format!("it is absent: {reason}")).and_then(seconds);
            let speed = theirs.and_then(|theirs| Ok(theirs / seconds(&contest.iris)?));
            self.judge(&format!("{title}, beside {name}"), speed, *aim);
        }
        Ok(())
    }

    fn judge(&mut self, subject: &str, speed: Peer<f64>, aim: Option<Aim>) {
        let (verdict, detail) = match (speed, aim) {
            (Err(reason), _) => ("not timed", reason),
            (Ok(speed), None) => ("no aim", format!("{speed:.2} of its speed")),
            (Ok(speed), Some(aim)) => match aim.judge(speed) {
                (_, detail) if self.is_virtual => ("meaningless", detail),
                (is_met, detail) => (if is_met { "met" } else { "MISSED" }, detail),
            },
        };
        self.has_shortfall |= aim.is_some() && verdict != "met";
        self.verdicts.push(format!("{verdict}: {subject}: {detail}"));
    }

    pub fn finish(self) -> ExitCode {
        println!("\n{}", self.verdicts.join("\n"));
        self.caveat.inspect(|caveat| println!("{caveat}"));
        self.failures.iter().for_each(|failure| println!("FAILED: {failure}"));
        ExitCode::from(u8::from(!self.failures.is_empty() || self.has_shortfall && self.caveat.is_none()))
    }
}
