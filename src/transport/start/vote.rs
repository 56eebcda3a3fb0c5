//! The vote on the provider.
#![forbid(unsafe_code)]

use serde::{Deserialize, Serialize};

use super::provider::list;

/// What one rank has.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Proposal {
    /// Equal for ranks that share a network stack.
    pub stack: u64,
    /// Best first.
    pub providers: Vec<String>,
}

/// What all ranks have.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Decision {
    /// A rank that does not share rank 0's network stack, if there is one.
    pub outsider: Option<u32>,
    /// In rank 0's order.
    pub providers: Vec<String>,
}

/// The decision on every rank's proposal.
pub(super) fn decide(proposals: Vec<Proposal>) -> Result<Decision, String> {
    let mut common = proposals[0].providers.clone();
    for (rank, Proposal { providers, .. }) in proposals.iter().enumerate() {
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
    let outsider = proposals.iter().position(|it| it.stack != proposals[0].stack);
    Ok(Decision { outsider: outsider.map(|rank| rank as u32), providers: common })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vote(proposals: &[(u64, &[&str])]) -> Result<Decision, String> {
        let names = |has: &[&str]| has.iter().map(|&name| name.into()).collect();
        decide(
            proposals.iter().map(|it| Proposal { stack: it.0, providers: names(it.1) }).collect(),
        )
    }

    #[test]
    fn the_best_providers_that_every_rank_has_win() {
        let (all, some) = (&["cxi", "net", "sockets"], &["sockets", "net"]);
        let providers = vec!["net".into(), "sockets".into()];
        let decision = vote(&[(7, all), (7, all), (8, some), (9, all)]);
        assert_eq!(decision, Ok(Decision { outsider: Some(2), providers }));
    }

    #[test]
    fn ranks_with_nothing_in_common_hear_who_has_what() {
        let refusal = vote(&[(7, &["cxi"]), (7, &["net"])]).unwrap_err();
        assert!(refusal.contains("rank 1 has net, and those before it cxi"), "{refusal}");
    }
}
