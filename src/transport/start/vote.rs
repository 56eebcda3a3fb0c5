//! The vote on the provider. Proposals and the decision are lines of text.
#![forbid(unsafe_code)]

use super::provider::list;
use crate::Rank;
use crate::transport::WIRE_VERSION;

/// What one rank has.
#[derive(Debug)]
pub(super) struct Proposal<'a> {
    /// Equal for ranks that share a network stack.
    pub stack: u64,
    /// Best first.
    pub providers: Vec<&'a str>,
}

/// What all ranks have.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Decision {
    /// A rank that does not share rank 0's network stack, or rank 0 if all do.
    pub outsider: Rank,
    /// In rank 0's order.
    pub providers: Vec<String>,
}

fn encode(number: u64, providers: &[&str]) -> Vec<u8> {
    format!("{WIRE_VERSION}\n{number}\n{}", providers.join("\n")).into()
}

fn decode(bytes: &[u8]) -> Option<(u64, Vec<&str>)> {
    let mut lines = str::from_utf8(bytes).ok()?.lines();
    if lines.next()?.parse() != Ok(WIRE_VERSION) {
        return None;
    }
    Some((lines.next()?.parse().ok()?, lines.collect()))
}

impl Proposal<'_> {
    pub fn encode(&self) -> Vec<u8> {
        encode(self.stack, &self.providers)
    }
}

impl Decision {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (outsider, providers) = decode(bytes)?;
        let providers = providers.into_iter().map(str::to_owned).collect();
        Some(Self { outsider: Rank(outsider.try_into().ok()?), providers })
    }
}

/// The encoded decision on every rank's proposal.
pub(super) fn decide(proposals: Vec<Vec<u8>>) -> Result<Vec<u8>, String> {
    let (mut home, mut outsider, mut common) = (0, 0, Vec::new());
    for (rank, proposal) in (0..).zip(&proposals) {
        let (stack, providers) =
            decode(proposal).ok_or(format!("rank {rank} runs another version of nearwire"))?;
        if rank == 0 {
            (home, common) = (stack, providers.clone());
        } else if stack != home && outsider == 0 {
            outsider = rank;
        }
        if !common.iter().any(|provider| providers.contains(provider)) {
            return Err(format!(
                "the ranks have no provider in common: rank {rank} has {}, and those before it {}; \
                 give every host the same libfabric and the same NEARWIRE_PROVIDER",
                list(providers),
                list(common),
            ));
        }
        common.retain(|provider| providers.contains(provider));
    }
    Ok(encode(outsider, &common))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vote(proposals: &[(u64, &[&str])]) -> Result<Decision, String> {
        let proposals =
            proposals.iter().map(|&(stack, has)| Proposal { stack, providers: has.into() });
        Ok(Decision::decode(&decide(proposals.map(|proposal| proposal.encode()).collect())?)
            .unwrap())
    }

    #[test]
    fn the_best_providers_that_every_rank_has_win() {
        let (all, some) = (&["cxi", "net", "sockets"], &["sockets", "net"]);
        let providers = vec!["net".into(), "sockets".into()];
        let decision = vote(&[(7, all), (7, all), (8, some), (9, all)]);
        assert_eq!(decision, Ok(Decision { outsider: Rank(2), providers }));
    }

    #[test]
    fn ranks_with_nothing_in_common_hear_who_has_what() {
        let refusal = vote(&[(7, &["cxi"]), (7, &["net"])]).unwrap_err();
        assert!(refusal.contains("rank 1 has net, and those before it cxi"), "{refusal}");
    }

    #[test]
    fn another_version_is_refused() {
        let refusal = decide(vec![b"0\n7\nnet".into()]).unwrap_err();
        assert!(refusal.contains("rank 0 runs another version"), "{refusal}");
    }
}
