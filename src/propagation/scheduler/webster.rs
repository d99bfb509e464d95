//! Apportions a count by weights with Webster's method (Sainte-Laguë).

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use crate::api::binding::TargetCluster;
use crate::api::object::SelectorTarget;

/// Which of two clusters with equal quotients gets a replica, in name order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TieBreaker {
    First,
    Last,
}

impl TieBreaker {
    /// Karmada uses the parity of the FNV-1a hash of the UID. This hashes the name, so that a
    /// preview agrees with the hub and a recreated template gets the same assignment.
    pub(super) fn from_target(target: SelectorTarget) -> Self {
        let bytes = target
            .namespace
            .bytes()
            .chain(*b"/")
            .chain(target.name.bytes());
        let hash = bytes.fold(0x811c_9dc5_u32, |hash, byte| {
            (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
        });
        if hash % 2 == 0 {
            Self::First
        } else {
            Self::Last
        }
    }
}

/// The quotient `weight / (2 * seats + 1)` of one cluster. The greatest gets the next seat.
#[derive(PartialEq, Eq)]
struct WebsterQuotient {
    weight: u64,
    seats: u64,
    precedence: isize,
}

impl Ord for WebsterQuotient {
    fn cmp(&self, other: &Self) -> Ordering {
        let cross_multiply = |quotient: &Self, opponent: &Self| {
            u128::from(quotient.weight) * u128::from(2 * opponent.seats + 1)
        };
        cross_multiply(self, other)
            .cmp(&cross_multiply(other, self))
            .then(other.seats.cmp(&self.seats))
            .then(self.precedence.cmp(&other.precedence))
    }
}

impl PartialOrd for WebsterQuotient {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Divides `total` in proportion to `weights`, or evenly if none is positive. The run time is
/// independent of `total`.
pub(super) fn apportion_count_by_weight(
    total: i64,
    weights: &[i64],
    tie_breaker: TieBreaker,
) -> Vec<i64> {
    let min_weight = i64::from(weights.iter().all(|weight| *weight <= 0));
    let weights = weights.iter().map(|weight| *weight.max(&min_weight) as u64);
    let weight_sum: u128 = weights.clone().map(u128::from).sum();
    // Flooring the quotas of `total` minus one seat per weight never assigns too many seats.
    let guaranteed_seats = total.saturating_sub(weights.len() as i64).max(0) as u128;
    let mut quotients: BinaryHeap<WebsterQuotient> = (weights.zip(0..))
        .map(|(weight, index)| WebsterQuotient {
            weight,
            seats: if guaranteed_seats == 0 {
                0
            } else {
                (u128::from(weight) * guaranteed_seats / weight_sum) as u64
            },
            precedence: if tie_breaker == TieBreaker::First {
                -index
            } else {
                index
            },
        })
        .collect();
    for _ in quotients.iter().map(|quotient| quotient.seats as i64).sum()..total {
        let Some(mut largest) = quotients.peek_mut() else {
            break;
        };
        largest.seats += 1;
    }
    let mut seat_counts = vec![0; quotients.len()];
    for quotient in quotients {
        seat_counts[quotient.precedence.unsigned_abs()] = quotient.seats as i64;
    }
    seat_counts
}

/// Divides a Job's `completions` in proportion to each target's replicas.
pub(crate) fn split_completions(total: i64, targets: &[TargetCluster]) -> Vec<i64> {
    apportion_count_by_weight(
        total,
        &targets
            .iter()
            .map(|target| target.replicas.unwrap_or(1))
            .collect::<Vec<_>>(),
        TieBreaker::First,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn apportionment_equals_sequential_webster_method() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let weights: Vec<i64> = (0..random.usize(1..8)).map(|_| random.i64(1..12)).collect();
            let total = random.i64(0..60);
            let tie_breaker = if random.bool() {
                TieBreaker::First
            } else {
                TieBreaker::Last
            };
            let mut seats = vec![0_i64; weights.len()];
            for _ in 0..total {
                let compute_priority = |index: usize| {
                    let order = if tie_breaker == TieBreaker::First {
                        -(index as i64)
                    } else {
                        index as i64
                    };
                    (
                        weights[index] as f64 / (2 * seats[index] + 1) as f64,
                        -seats[index],
                        order,
                    )
                };
                let largest = (0..weights.len())
                    .max_by(|a, b| {
                        compute_priority(*a)
                            .partial_cmp(&compute_priority(*b))
                            .unwrap()
                    })
                    .unwrap();
                seats[largest] += 1;
            }
            assert_eq!(
                apportion_count_by_weight(total, &weights, tie_breaker),
                seats,
                "{total} over {weights:?}"
            );
        }
    }

    #[test]
    fn apportionment_preserves_total_for_boundary_values() {
        assert_eq!(
            apportion_count_by_weight(i64::MAX, &[i64::MAX, i64::MAX, 1], TieBreaker::First)
                .iter()
                .sum::<i64>(),
            i64::MAX
        );
        assert_eq!(
            apportion_count_by_weight(3, &[0, 0], TieBreaker::Last),
            [1, 2]
        );
        assert_eq!(
            apportion_count_by_weight(3, &[0, 1], TieBreaker::First),
            [0, 3]
        );
        assert!(apportion_count_by_weight(3, &[], TieBreaker::First).is_empty());
    }
}
