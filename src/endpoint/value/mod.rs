//! Messages that are any serialisable value, in postcard's format.
#![forbid(unsafe_code)]

mod bounded;

use bounded::Bounds;
use futures_core::Stream;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::futures::Messages;
use super::{AsyncEndpoint, Endpoint};
use crate::engine::Mode;
use crate::{Error, Peer, Result, Source, Status, Tag, Tags};

impl Endpoint {
    /// Sends `value`, encoded by [postcard](https://docs.rs/postcard).
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Source, Tag};
    /// # let mut ep = Endpoint::from_env()?;
    /// ep.send_value(Rank(0), Tag(0), &("mesh", vec![Some(1.5), None]))?;
    /// let (value, _) = ep.recv_value::<(String, Vec<Option<f64>>)>(Source::Any, Tag(0))?;
    /// assert_eq!(value, ("mesh".into(), vec![Some(1.5), None]));
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn send_value<'a, T: Serialize + ?Sized>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        value: &T,
    ) -> Result<()> {
        self.send(to, tag, &encode(value)?)
    }

    /// Receives what [`send_value`](Self::send_value) has sent. The message does not name its type,
    /// so both sides must agree on that.
    ///
    /// # Errors
    /// [`Error::Decode`] if the message is not exactly one `T`, claims an absurd length, or nests
    /// too deeply for the stack. It has then been received.
    pub fn recv_value<'a, T: DeserializeOwned>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<(T, Status)> {
        self.recv_vec(from, tags).and_then(|(bytes, status)| decode(&bytes, status))
    }
}

impl AsyncEndpoint {
    /// As [`Endpoint::send_value`]. The value is encoded at once, and the future does not borrow it.
    pub fn send_value<'a, T: Serialize + ?Sized, P: Into<Peer<'a>>>(
        &self,
        to: P,
        tag: Tag,
        value: &T,
    ) -> impl Future<Output = Result<()>> + Send + use<'_, T, P> {
        let send = encode(value).map(|it| self.send_in_mode(to.into(), tag, it, Mode::Standard));
        async { send?.await.map(drop) }
    }

    /// As [`Endpoint::recv_value`].
    pub fn recv_value<'a, T: DeserializeOwned>(
        &'a self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> impl Future<Output = Result<(T, Status)>> + Send {
        let receive = self.recv_vec(from.into(), tags.into());
        async { receive.await.and_then(|(bytes, status)| decode(&bytes, status)) }
    }

    /// As [`messages`](Self::messages), and decodes each. It goes on after an [`Error::Decode`].
    pub fn values<'a, T: DeserializeOwned>(
        &'a self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> impl Stream<Item = Result<(T, Status)>> + Send + Unpin {
        Messages::new(self, from.into(), tags.into(), |bytes, status| decode(bytes, status))
    }
}

fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    postcard::to_extend(value, Vec::with_capacity(64)).map_err(|error| {
        Error::invalid(format_args!("cannot encode a {}: {error}", std::any::type_name::<T>()))
    })
}

fn decode<T: DeserializeOwned>(bytes: &[u8], status: Status) -> Result<(T, Status)> {
    let (mut input, bounds) = (postcard::Deserializer::from_bytes(bytes), Bounds::new(bytes.len()));
    let reason = match (T::deserialize(bounds.on(&mut input)), input.finalize()) {
        (Ok(value), Ok([])) => return Ok((value, status)),
        (Err(error), _) | (_, Err(error)) => {
            bounds.exceeded().map_or_else(|| error.to_string(), String::from)
        }
        (_, Ok(rest)) => format!("{} bytes are left over", rest.len()),
    };
    let reason = format!("as {}: {reason}", std::any::type_name::<T>()).into();
    Err(Error::Decode { status, reason })
}
