//! Whether the provider may be given a message for one peer, or that must go another way.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

/// How long a provider has to connect. A peer that polls lets it, and then costs no descriptor.
const CONNECT_PATIENCE: Duration = Duration::from_millis(5);

/// How long packets that the provider might lose wait for the peer's acknowledgement.
const ACK_PATIENCE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Connection {
    /// The provider is given nothing before a handshake. Since the last tick, a packet may have gone
    /// on the stream instead, and the peer may have been asked.
    Barred { wanted: bool, asked: bool },
    /// The provider has taken no packet, and may have been refusing them since some time.
    Pending(Option<Instant>),
    /// Packets may have been waiting for an acknowledgement since some time.
    Made(Option<Instant>),
    /// They have waited too long, so the peer is busy or dead.
    Silent,
}

impl Connection {
    pub fn new(needs_handshake: bool) -> Self {
        if needs_handshake {
            Self::Barred { wanted: false, asked: false }
        } else {
            Self::Pending(None)
        }
    }

    #[inline]
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Pending(_) | Self::Made(_))
    }

    #[inline]
    pub fn provider_took_one(&mut self) {
        if let Self::Pending(_) = self {
            *self = Self::Made(None);
        }
    }

    /// Whether a packet that the provider has not taken should go on the stream.
    pub fn gives_way_to_stream(&mut self) -> bool {
        match self {
            Self::Barred { wanted, asked } => {
                *wanted |= !*asked;
                true
            }
            Self::Pending(since) => {
                since.get_or_insert_with(Instant::now).elapsed() > CONNECT_PATIENCE
            }
            Self::Made(_) => false,
            Self::Silent => true,
        }
    }

    /// Notes that packets wait for an acknowledgement, and returns whether that is overdue.
    #[inline]
    pub fn is_overdue(&mut self) -> bool {
        match self {
            Self::Made(since @ None) => *since = Some(Instant::now()),
            Self::Made(Some(since)) if since.elapsed() > ACK_PATIENCE => *self = Self::Silent,
            _ => {}
        }
        *self == Self::Silent
    }

    #[inline]
    pub fn acknowledged(&mut self) {
        if let Self::Made(_) | Self::Silent = self {
            *self = Self::Made(None);
        }
    }

    /// Whether the peer should be asked for a handshake. After that it counts as asked.
    #[inline]
    pub fn take_wish(&mut self) -> bool {
        let wanted = matches!(self, Self::Barred { wanted: true, .. });
        if wanted {
            *self = Self::Barred { wanted: false, asked: true };
        }
        wanted
    }

    pub fn tick(&mut self) {
        if let Self::Barred { asked, .. } = self {
            *asked = false;
        }
    }
}
