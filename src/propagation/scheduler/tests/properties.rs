//! Property tests of the scheduler, over seeded random clusters, policies and update sequences.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::api::propagation::{ReplicaStrategy, SpreadConstraint};
use crate::api::selector::get_topology_groups;
use crate::propagation::scheduler::spread;

const CLUSTER_NAMES: [&str; 7] = ["a", "b", "c", "d", "e", "f", "g"];

fn generate_clusters(random: &mut Rng) -> Vec<Arc<Cluster>> {
    let generate_cluster = |name: &&str| {
        // A cluster's topology is derived from its name, so only its state varies.
        let mut topology_random = Rng::with_seed(name.as_bytes()[0].into());
        let mut generate_group =
            |group_count: u8| format!("g{}", topology_random.u8(..group_count));
        let mut fields = json!({
            "region": generate_group(3),
            "zones": [generate_group(4)],
            "provider": generate_group(2),
        });
        fields["pods"] = random.i64(0..15).into();
        fields["ready"] = (random.u8(..8) > 0).into();
        if random.u8(..8) == 0 {
            fields["taints"] = json!([{"key": "k", "effect": "NoSchedule"}]);
        }
        (random.u8(..10) > 0).then(|| build_cluster(name, fields))
    };
    CLUSTER_NAMES.iter().filter_map(generate_cluster).collect()
}

fn generate_spread_constraints(random: &mut Rng) -> Value {
    let mut constraints = Vec::new();
    for field in ["cluster", "region", "zone", "provider"] {
        let min = random.i64(0..4);
        if field == "cluster" || random.u8(..3) == 0 {
            let max = if random.u8(..4) == 0 {
                0
            } else {
                min + random.i64(0..3)
            };
            constraints.push(json!({"spreadByField": field, "minGroups": min, "maxGroups": max}));
        }
    }
    constraints.into()
}

fn generate_placement(random: &mut Rng) -> Value {
    let weighted =
        format_static_weights(&[("a, b, c", random.i64(1..9)), ("c, d, e", random.i64(1..9))]);
    let strategy = random
        .choice(["", EVEN, &weighted, DYNAMIC, AGGREGATED])
        .unwrap();
    let mut placement = parse_flow_map(strategy);
    if random.bool() {
        placement["spreadConstraints"] = generate_spread_constraints(random);
    }
    let has_overflow = [DYNAMIC, AGGREGATED].contains(&strategy) && random.bool();
    let term_count = random.usize(..3);
    let mut generate_term = |name: String| {
        let cluster_names = random.choose_multiple(CLUSTER_NAMES, 4);
        json!({"affinityName": name, "clusterNames": cluster_names})
    };
    let generate_tiered_term = |index| {
        let mut primary = generate_term(format!("term{index}"));
        primary["overflowAffinities"] = has_overflow
            .then(|| json!([generate_term(format!("tier{index}"))]))
            .into();
        primary
    };
    placement["clusterAffinities"] = (0..term_count).map(generate_tiered_term).collect();
    placement
}

/// The number of distinct `constraint.spread_by_field` groups of `clusters`.
fn count_groups(constraint: &SpreadConstraint, clusters: &[&Cluster]) -> i64 {
    let groups: BTreeSet<_> = clusters
        .iter()
        .flat_map(|cluster| get_topology_groups(cluster, constraint.spread_by_field))
        .collect();
    groups.len() as i64
}

fn is_within_max_groups(constraint: &SpreadConstraint, clusters: &[&Cluster]) -> bool {
    constraint.max_groups == 0 || count_groups(constraint, clusters) <= constraint.max_groups
}

fn satisfies_constraints(constraints: &[SpreadConstraint], clusters: &[&Cluster]) -> bool {
    let is_satisfied = |constraint| {
        is_within_max_groups(constraint, clusters)
            && count_groups(constraint, clusters) >= constraint.min_groups.max(1)
    };
    constraints.iter().all(is_satisfied)
}

fn assert_schedule_invariants(
    fixture: &ScheduleFixture,
    clusters: &[Arc<Cluster>],
    result: &ScheduleResult,
) {
    let context = format!("{result:?}\n{fixture:?}\n{clusters:?}");
    let find_cluster = |target: &TargetCluster| {
        clusters
            .iter()
            .find(|cluster| cluster.name == target.name)
            .unwrap()
            .as_ref()
    };
    let selected: Vec<&Cluster> = result.clusters.iter().map(find_cluster).collect();
    assert!(
        !selected.is_empty() && selected.is_sorted_by(|a, b| a.name < b.name),
        "{context}"
    );

    let constraints = &fixture.placement.spread_constraints;
    assert!(
        constraints
            .iter()
            .all(|constraint| is_within_max_groups(constraint, &selected)),
        "{context}"
    );
    if fixture.placement.resolve_replica_strategy() == ReplicaStrategy::Duplicated {
        assert!(satisfies_constraints(constraints, &selected), "{context}");
    } else {
        assert_eq!(
            result
                .clusters
                .iter()
                .map(|target| target.replicas.unwrap())
                .sum::<i64>(),
            fixture.replicas,
            "{context}"
        );
    }
    for (target, cluster) in result.clusters.iter().zip(selected) {
        let previous_target = fixture
            .previous
            .clusters
            .iter()
            .find(|entry| entry.name == target.name);
        assert!(
            !fixture.evicted_clusters.contains(&cluster.name),
            "{context}"
        );
        assert!(
            previous_target.is_some() || (cluster.spec.taints.is_empty() && cluster.is_ready()),
            "{context}"
        );
        if fixture.placement.requires_capacity() {
            let free_pods = cluster
                .status
                .resource_summary
                .as_ref()
                .unwrap()
                .allocatable["pods"]
                .to_units() as i64;
            let previous_replicas =
                previous_target.map_or(0, |entry| entry.replicas.unwrap_or(fixture.replicas));
            assert!(
                target.replicas.unwrap() <= previous_replicas + free_pods,
                "{context}"
            );
        }
    }

    let decisions = fixture
        .call_with_request(|request| explain_schedule(request, clusters))
        .into_iter()
        .filter(|decision| decision.is_selected);
    let explained: Vec<_> = decisions
        .map(|decision| TargetCluster {
            name: decision.cluster,
            replicas: decision.replicas,
        })
        .collect();
    assert_eq!(explained, result.clusters, "{context}");

    let converged = ScheduleFixture {
        previous: result.clone(),
        is_placement_changed: false,
        is_rebalance: false,
        ..fixture.clone()
    };
    assert_eq!(
        converged
            .call_with_request(|request| schedule_template(request, clusters))
            .as_ref(),
        Ok(result),
        "{context}"
    );
}

#[test]
fn schedule_preserves_replica_total_and_bounds_and_is_idempotent() {
    let mut random = Rng::with_seed(4);
    let mut success_count = 0;
    for _ in 0..300 {
        let mut fixture =
            ScheduleFixture::from_placement(generate_placement(&mut random), random.i64(0..20));
        let mut clusters = generate_clusters(&mut random);
        for _ in 0..8 {
            if let Ok(result) =
                fixture.call_with_request(|request| schedule_template(request, &clusters))
            {
                assert_schedule_invariants(&fixture, &clusters, &result);
                fixture.store_result(result);
                success_count += 1;
            }
            match random.u8(..5) {
                0 => fixture.replicas = random.i64(0..20),
                1 => clusters = generate_clusters(&mut random),
                2 => fixture.is_rebalance = true,
                3 => {
                    fixture.evicted_clusters =
                        vec![random.choice(CLUSTER_NAMES).unwrap().to_owned()]
                }
                _ => {
                    fixture.placement =
                        ScheduleFixture::from_placement(generate_placement(&mut random), 0)
                            .placement;
                    fixture.is_placement_changed = true;
                }
            }
        }
    }
    assert!(
        success_count > 1200,
        "only {success_count} requests were schedulable"
    );
}

#[test]
fn dynamic_scaling_is_monotonic_per_cluster() {
    let mut random = Rng::with_seed(5);
    for _ in 0..200 {
        let mut fixture = ScheduleFixture::new(
            if random.bool() { DYNAMIC } else { AGGREGATED },
            random.i64(1..12),
        );
        let clusters = generate_clusters(&mut random);
        let Ok(before) = fixture.call_with_request(|request| schedule_template(request, &clusters))
        else {
            continue;
        };
        let old_replicas = fixture.replicas;
        let new_replicas = random.i64(1..24);
        fixture.previous = before.clone();
        let Ok(after) = fixture
            .set_replicas(new_replicas)
            .call_with_request(|request| schedule_template(request, &clusters))
        else {
            continue;
        };
        let (smaller_result, larger_result) = if new_replicas < old_replicas {
            (after, before)
        } else {
            (before, after)
        };
        let is_within_larger = |smaller: &TargetCluster| {
            larger_result
                .clusters
                .iter()
                .any(|larger| larger.name == smaller.name && larger.replicas >= smaller.replicas)
        };
        assert!(
            smaller_result.clusters.iter().all(is_within_larger),
            "{smaller_result:?} {larger_result:?}"
        );
    }
}

#[test]
fn spread_search_succeeds_if_any_subset_is_feasible() {
    let mut random = Rng::with_seed(6);
    for _ in 0..300 {
        let constraints = ScheduleFixture::from_placement(
            json!({"spreadConstraints": generate_spread_constraints(&mut random)}),
            1,
        )
        .placement
        .spread_constraints;
        let clusters = generate_clusters(&mut random);
        let mut ranked: Vec<&Cluster> = clusters.iter().map(Arc::as_ref).collect();
        random.shuffle(&mut ranked);
        let select_subset = |mask: u32| {
            (0..ranked.len())
                .filter(|index| mask >> index & 1 == 1)
                .map(|index| ranked[index])
                .collect::<Vec<_>>()
        };
        match spread::select_clusters(&constraints, &ranked) {
            Ok(selected) => {
                assert!(
                    satisfies_constraints(
                        &constraints,
                        &select_subset(selected.iter().map(|index| 1 << index).sum())
                    ),
                    "{constraints:?}"
                )
            }
            Err(_) => {
                assert!(
                    !(1..1 << ranked.len())
                        .any(|mask| satisfies_constraints(&constraints, &select_subset(mask))),
                    "{constraints:?}"
                )
            }
        }
    }
}
