//! The text of PMI-1: replies, which are lines of `name=value` words, and values, which travel as
//! short pieces of hexadecimal.
#![forbid(unsafe_code)]

use std::io::{BufRead, Read};

use super::MAX_VALUE;

/// The longest reply. Launchers advertise values of 1,024 bytes.
pub(super) const MAX_LINE: usize = 4096;

/// Bytes of a value in one piece. Hydra and Slurm both break short of what they advertise.
const PIECE: usize = 256;
const MORE: char = 'm';
const LAST: char = 'z';

/// A launcher's answer that reports success.
#[derive(Debug)]
pub(super) struct Reply(String);

impl Reply {
    /// Reads one line, which must be the command `expected`.
    pub fn read(from: &mut impl BufRead, expected: &str) -> Result<Self, String> {
        let mut line = String::new();
        let read = from.take(MAX_LINE as u64).read_line(&mut line);
        match read.map_err(|error| error.to_string())? {
            _ if line.ends_with('\n') => {}
            MAX_LINE => return Err(format!("its reply is longer than {MAX_LINE} bytes")),
            _ => return Err("it has closed the connection".into()),
        }
        let reply = Self(line);
        if let Some(code) = reply.field("rc").ok().filter(|&code| code != "0") {
            let reason = reply.field("msg").map(|words| words.replace('_', " "));
            return Err(reason.unwrap_or_else(|_| format!("it refused with code {code}")));
        }
        match reply.field("cmd")? {
            command if command == expected => Ok(reply),
            command => Err(format!("it replied {command:?} in place of {expected}")),
        }
    }

    pub fn field(&self, name: &str) -> Result<&str, String> {
        let mut words = self.0.split_ascii_whitespace();
        let value = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        value.ok_or_else(|| format!("its reply has no {name}"))
    }
}

/// Cuts `value` into at least one piece. Each says whether another follows.
pub(super) fn split(value: &[u8]) -> impl Iterator<Item = String> {
    let last = value.len().saturating_sub(1) / PIECE;
    (0..=last).map(move |index| {
        let mark = if index == last { LAST } else { MORE };
        let bytes = value[index * PIECE..].iter().take(PIECE);
        format!("{mark}{}", bytes.map(|byte| format!("{byte:02x}")).collect::<String>())
    })
}

/// Appends `piece` to `value`, and tells whether it was the last.
pub(super) fn join(value: &mut Vec<u8>, piece: &str) -> Result<bool, String> {
    let garbled = || "the value is garbled".to_owned();
    let (last, hex) = match (piece.strip_prefix(LAST), piece.strip_prefix(MORE)) {
        (Some(hex), _) if hex.len() % 2 == 0 => (true, hex),
        (_, Some(hex)) if hex.len() == 2 * PIECE => (false, hex),
        _ => return Err(garbled()),
    };
    if value.len() + hex.len() / 2 > MAX_VALUE {
        return Err(format!("the value is longer than {MAX_VALUE} bytes"));
    }
    let digit = |byte| char::from(byte).to_digit(16).ok_or_else(garbled);
    for pair in hex.as_bytes().chunks_exact(2) {
        value.push((digit(pair[0])? << 4 | digit(pair[1])?) as u8);
    }
    Ok(last)
}
