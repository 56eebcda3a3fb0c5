//! The forms that a setting's value can take: how each is read, bounded and shown.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::TransportKind;

/// A set of values with a spelling. What `show` writes, `parse` reads back, secrets aside.
pub(super) trait Form {
    type Value;

    fn parse(&self, text: &str) -> Option<Self::Value>;

    /// Whether `value` is in range, however it was given.
    fn allows(&self, _value: &Self::Value) -> bool {
        true
    }

    fn show(&self, value: &Self::Value) -> String;

    /// The valid choices, as the end of the sentence "It must be ...".
    fn choices(&self) -> String;

    /// `text` as an error message may repeat it.
    fn quote(&self, text: &str) -> String {
        format!("{text:?}")
    }
}

/// On or off.
pub(super) struct Switch;

impl Form for Switch {
    type Value = bool;

    fn parse(&self, text: &str) -> Option<bool> {
        match text.trim().to_ascii_lowercase().as_str() {
            "1" | "true" | "on" | "yes" => Some(true),
            "0" | "false" | "off" | "no" => Some(false),
            _ => None,
        }
    }

    fn show(&self, value: &bool) -> String {
        if *value { "on" } else { "off" }.into()
    }

    fn choices(&self) -> String {
        "1, true, on or yes; or 0, false, off or no".into()
    }
}

/// A level of detail for the log.
pub(super) struct Level;

impl Form for Level {
    type Value = tracing::Level;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        text.trim().parse().ok()
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_str().to_lowercase()
    }

    fn choices(&self) -> String {
        "error, warn, info, debug or trace".into()
    }
}

/// A whole number.
pub(super) struct Count(pub RangeInclusive<u32>);

impl Form for Count {
    type Value = u32;

    fn parse(&self, text: &str) -> Option<u32> {
        text.trim().parse().ok()
    }

    fn allows(&self, value: &u32) -> bool {
        self.0.contains(value)
    }

    fn show(&self, value: &u32) -> String {
        value.to_string()
    }

    fn choices(&self) -> String {
        format!("a whole number from {} to {}", self.0.start(), self.0.end())
    }
}

/// A number of bytes, up to the given one. Every unit is a power of 1,024.
pub(super) struct Bytes(pub usize);

const BYTE_UNITS: [(char, u32); 4] = [('T', 40), ('G', 30), ('M', 20), ('K', 10)];

impl Form for Bytes {
    type Value = usize;

    fn parse(&self, text: &str) -> Option<usize> {
        let (number, unit) = split_unit(text);
        let shift = match unit.to_ascii_uppercase().as_str() {
            "" | "B" => 0,
            unit => BYTE_UNITS.iter().find_map(|&(letter, shift)| {
                matches!(unit.strip_prefix(letter)?, "" | "B" | "IB").then_some(shift)
            })?,
        };
        number.parse::<usize>().ok()?.checked_mul(1 << shift)
    }

    fn allows(&self, value: &usize) -> bool {
        *value <= self.0
    }

    fn show(&self, &value: &usize) -> String {
        match BYTE_UNITS.iter().find(|(_, shift)| value > 0 && value.trailing_zeros() >= *shift) {
            Some((letter, shift)) => format!("{}{letter}iB", value >> shift),
            None => value.to_string(),
        }
    }

    fn choices(&self) -> String {
        format!("a size from 0 to {}, such as 4096, 64K or 64MiB", self.show(&self.0))
    }
}

/// A length of time, from the given one up to a week. A bare number is in seconds.
pub(super) struct Time(pub Duration);

impl Time {
    const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);
}

impl Form for Time {
    type Value = Duration;

    fn parse(&self, text: &str) -> Option<Duration> {
        let (number, unit) = split_unit(text);
        let seconds = match unit.to_ascii_lowercase().as_str() {
            "ms" => 1e-3,
            "" | "s" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        Duration::try_from_secs_f64(number.parse::<f64>().ok()? * seconds).ok()
    }

    fn allows(&self, value: &Duration) -> bool {
        (self.0..=Self::LONGEST).contains(value)
    }

    fn show(&self, value: &Duration) -> String {
        match value.subsec_nanos() {
            0 => format!("{}s", value.as_secs()),
            _ => format!("{}ms", value.as_nanos() as f64 / 1e6),
        }
    }

    fn choices(&self) -> String {
        format!("a time from {} to a week, such as 500ms, 30s or 2m", self.show(&self.0))
    }
}

fn split_unit(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    (number.trim_end(), unit)
}

/// A short line of text.
pub(super) struct Text;

impl Text {
    const LONGEST: usize = 255;
}

impl Form for Text {
    type Value = String;

    fn parse(&self, text: &str) -> Option<String> {
        Some(text.into())
    }

    fn allows(&self, value: &String) -> bool {
        (1..=Self::LONGEST).contains(&value.len()) && !value.contains(char::is_control)
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }

    fn choices(&self) -> String {
        format!("1 to {} bytes of printable text", Self::LONGEST)
    }
}

/// [`Text`] that is never shown.
pub(super) struct Secret;

impl Secret {
    const MASK: &str = "(hidden)";
}

impl Form for Secret {
    type Value = String;

    fn parse(&self, text: &str) -> Option<String> {
        Text.parse(text)
    }

    fn allows(&self, value: &String) -> bool {
        Text.allows(value)
    }

    fn show(&self, _: &String) -> String {
        Self::MASK.into()
    }

    fn choices(&self) -> String {
        Text.choices()
    }

    fn quote(&self, _: &str) -> String {
        Self::MASK.into()
    }
}

/// The path of a directory.
pub(super) struct Directory;

impl Form for Directory {
    type Value = PathBuf;

    fn parse(&self, text: &str) -> Option<PathBuf> {
        Some(text.into())
    }

    fn allows(&self, value: &PathBuf) -> bool {
        !value.as_os_str().is_empty()
    }

    fn show(&self, value: &PathBuf) -> String {
        value.display().to_string()
    }

    fn choices(&self) -> String {
        "the path of a directory".into()
    }
}

/// Transports in order of preference, each at most once.
pub(super) struct Transports;

impl Form for Transports {
    type Value = Vec<TransportKind>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        let named = |word: &str| {
            TransportKind::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(word))
        };
        text.split(',').map(str::trim).map(named).collect()
    }

    fn allows(&self, kinds: &Self::Value) -> bool {
        !kinds.is_empty() && kinds.iter().enumerate().all(|(at, kind)| !kinds[..at].contains(kind))
    }

    fn show(&self, kinds: &Self::Value) -> String {
        kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(",")
    }

    fn choices(&self) -> String {
        "shm, fabric, or both with a comma between them".into()
    }
}

/// A form that may be left unset.
pub(super) struct Optional<F>(pub F);

impl<F: Form> Form for Optional<F> {
    type Value = Option<F::Value>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        self.0.parse(text).map(Some)
    }

    fn allows(&self, value: &Self::Value) -> bool {
        value.as_ref().is_none_or(|value| self.0.allows(value))
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map_or_else(|| "unset".into(), |value| self.0.show(value))
    }

    fn choices(&self) -> String {
        self.0.choices()
    }

    fn quote(&self, text: &str) -> String {
        self.0.quote(text)
    }
}
