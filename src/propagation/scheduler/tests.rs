//! Table tests of the scheduler. The expected results are Karmada's, unless a comment says
//! otherwise.

mod properties;

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::api::cluster::Cluster;
use crate::api::object::ObjectExt;
use crate::api::propagation::{PropagationSpec, PurgeMode};
use crate::api::taint_policy::TaintPolicy;
use crate::manifest::parse_yaml;

const EVEN: &str = "replicaScheduling: {}";
const DYNAMIC: &str = "replicaScheduling: {weightPreference: {dynamicWeight: AvailableReplicas}}";
const AGGREGATED: &str = "replicaScheduling: {replicaDivisionPreference: Aggregated}";

fn parse_flow_map(fields: &str) -> Value {
    parse_yaml(&format!("{{{fields}}}")).unwrap()
}

/// `fields` is the Cluster's spec, plus three status shorthands: `pods` (the allocatable pod
/// count), `ready` and `serves` (a kind in `apps/v1`).
fn build_cluster(name: &str, mut fields: Value) -> Arc<Cluster> {
    let mut take_field = |field: &str| fields.as_object_mut().unwrap().remove(field);
    let resource_summary = take_field("pods").map(|pods| json!({"allocatable": {"pods": pods}}));
    let conditions = take_field("ready").map(
        |ready| json!([{"type": "Ready", "status": if ready == true { "True" } else { "False" }}]),
    );
    let api_enablements = take_field("serves").map(
        |kind| json!([{"groupVersion": "apps/v1", "resources": [{"name": "", "kind": kind}]}]),
    );
    let status = json!({
        "resourceSummary": resource_summary,
        "conditions": conditions,
        "apiEnablements": api_enablements,
    });
    Arc::new(
        Cluster::from_object(
            &json!({"metadata": {"name": name}, "spec": fields, "status": status}),
        )
        .unwrap(),
    )
}

fn build_clusters(clusters: &str) -> Vec<Arc<Cluster>> {
    parse_flow_map(clusters)
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, fields)| build_cluster(name, fields.clone()))
        .collect()
}

fn build_propagation_spec(mut fields: Value) -> PropagationSpec {
    fields["resourceSelectors"] = json!([{"apiVersion": "apps/v1", "kind": "Deployment"}]);
    PropagationSpec::from_object(&json!({"spec": fields})).unwrap()
}

/// The scheduling state of one template across several scheduler runs.
#[derive(Clone, Debug)]
struct ScheduleFixture {
    template: Value,
    placement: Placement,
    replicas: i64,
    previous: ScheduleResult,
    is_placement_changed: bool,
    is_rebalance: bool,
    evicted_clusters: Vec<String>,
}

impl ScheduleFixture {
    fn new(placement: &str, replicas: i64) -> Self {
        Self::from_placement(parse_flow_map(placement), replicas)
    }

    fn from_placement(placement: Value, replicas: i64) -> Self {
        Self {
            template: json!({
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": {"name": "web"},
            }),
            placement: build_propagation_spec(json!({"placement": placement})).placement,
            replicas,
            previous: ScheduleResult::default(),
            is_placement_changed: false,
            is_rebalance: false,
            evicted_clusters: Vec::new(),
        }
    }

    fn call_with_request<T>(&self, function: impl FnOnce(&ScheduleRequest) -> T) -> T {
        function(&ScheduleRequest {
            placement: &self.placement,
            target: self.template.as_selector_target(),
            workload: Some(&WorkloadRequirements {
                replicas: self.replicas,
                ..WorkloadRequirements::default()
            }),
            previous: &self.previous,
            is_placement_changed: self.is_placement_changed,
            is_rebalance: self.is_rebalance,
            evicted_clusters: &self.evicted_clusters,
            peers: &Default::default(),
        })
    }

    fn store_result(&mut self, result: ScheduleResult) {
        self.previous = result;
        self.is_placement_changed = false;
        self.is_rebalance = false;
    }

    /// Runs the scheduler and stores its result. Returns the targets, as `a=2 b=1`, or the error.
    fn schedule_clusters(&mut self, clusters: &str) -> String {
        match self
            .call_with_request(|request| schedule_template(request, &build_clusters(clusters)))
        {
            Ok(result) => self.store_result(result),
            Err(error) => return error.to_string(),
        }
        self.previous
            .clusters
            .iter()
            .map(TargetCluster::to_string)
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn set_replicas(&mut self, replicas: i64) -> &mut Self {
        self.replicas = replicas;
        self
    }

    fn request_rebalance(&mut self) -> &mut Self {
        self.is_rebalance = true;
        self
    }
}

fn format_static_weights(entries: &[(&str, i64)]) -> String {
    let format_entry = |(names, weight): &(&str, i64)| {
        format!("{{targetCluster: {{clusterNames: [{names}]}}, weight: {weight}}}")
    };
    let list = entries
        .iter()
        .map(format_entry)
        .collect::<Vec<_>>()
        .join(", ");
    format!("replicaScheduling: {{weightPreference: {{staticWeightList: [{list}]}}}}")
}

#[test]
fn scheduler_assigns_replicas_per_strategy() {
    let clusters = "a: {pods: 18}, b: {pods: 12}, c: {pods: 6}";
    for (placement, replicas, expected) in [
        (String::new(), 99, "a b c"),
        (
            "replicaScheduling: {replicaSchedulingType: Duplicated}".into(),
            5,
            "a b c",
        ),
        (EVEN.into(), 6, "a=2 b=2 c=2"),
        (
            format_static_weights(&[("a", 3), ("b", 2), ("c", 1)]),
            12,
            "a=6 b=4 c=2",
        ),
        (
            format_static_weights(&[("a", 3), ("b", 2), ("c", 1)]),
            14,
            "a=7 b=5 c=2",
        ),
        // The largest remainder method would assign 4, 2 and 1.
        (
            format_static_weights(&[("a", 53), ("b", 24), ("c", 23)]),
            7,
            "a=3 b=2 c=2",
        ),
        (
            format_static_weights(&[("a, b", 1), ("b", 2)]),
            3,
            "a=1 b=2",
        ),
        (format_static_weights(&[("elsewhere", 5)]), 3, "a=1 b=1 c=1"),
        (format_static_weights(&[("a", 9), ("b", 1)]), 2, "a=2"),
        (DYNAMIC.into(), 12, "a=6 b=4 c=2"),
        (
            DYNAMIC.into(),
            37,
            "the feasible clusters have capacity for 36 of 37 replicas",
        ),
        (AGGREGATED.into(), 18, "a=18"),
        (AGGREGATED.into(), 20, "a=12 b=8"),
    ] {
        assert_eq!(
            ScheduleFixture::new(&placement, replicas).schedule_clusters(clusters),
            expected,
            "{placement}"
        );
    }
}

#[test]
fn dynamic_scaling_assigns_only_replica_delta() {
    let mut fixture = ScheduleFixture::new(DYNAMIC, 6);
    assert_eq!(
        fixture.schedule_clusters("a: {pods: 20}, b: {pods: 10}"),
        "a=4 b=2"
    );
    assert_eq!(
        fixture.schedule_clusters("a: {pods: 0}, b: {pods: 90}, c: {pods: 90}"),
        "a=4 b=2"
    );
    assert_eq!(
        fixture
            .set_replicas(9)
            .schedule_clusters("a: {pods: 0}, b: {pods: 90}"),
        "a=4 b=5"
    );
    assert_eq!(
        fixture
            .set_replicas(2)
            .schedule_clusters("a: {pods: 0}, b: {pods: 90}"),
        "a=1 b=1"
    );
    assert_eq!(
        fixture
            .request_rebalance()
            .schedule_clusters("a: {pods: 0}, b: {pods: 90}"),
        "b=2"
    );

    let mut aggregated = ScheduleFixture::new(AGGREGATED, 4);
    assert_eq!(
        aggregated.schedule_clusters("a: {pods: 9}, b: {pods: 5}"),
        "a=4"
    );
    assert_eq!(
        aggregated
            .set_replicas(6)
            .schedule_clusters("a: {pods: 5}, b: {pods: 50}"),
        "a=6"
    );
    assert_eq!(
        aggregated
            .request_rebalance()
            .schedule_clusters("a: {pods: 3}, b: {pods: 50}"),
        "b=6"
    );
}

#[test]
fn new_cluster_receives_divided_replicas_only_on_rebalance() {
    let mut duplicated = ScheduleFixture::new("", 4);
    let mut divided = ScheduleFixture::new(EVEN, 4);
    assert_eq!(
        [
            duplicated.schedule_clusters("a: {}"),
            divided.schedule_clusters("a: {}")
        ],
        ["a", "a=4"]
    );
    assert_eq!(
        [
            duplicated.schedule_clusters("a: {}, b: {}"),
            divided.schedule_clusters("a: {}, b: {}")
        ],
        ["a b", "a=4"]
    );
    assert_eq!(
        divided
            .request_rebalance()
            .schedule_clusters("a: {}, b: {}"),
        "a=2 b=2"
    );
}

/// Karmada deletes the member objects.
#[test]
fn scale_to_zero_retains_target_clusters() {
    for placement in [EVEN, DYNAMIC, AGGREGATED] {
        let mut fixture = ScheduleFixture::new(placement, 4);
        let clusters = "a: {pods: 2}, b: {pods: 2}";
        assert_eq!(fixture.schedule_clusters(clusters), "a=2 b=2");
        assert_eq!(
            fixture.set_replicas(0).schedule_clusters(clusters),
            "a=0 b=0"
        );
        assert_eq!(
            fixture.set_replicas(4).schedule_clusters(clusters),
            "a=2 b=2"
        );
    }
}

#[test]
fn dynamic_division_fails_while_ready_cluster_capacity_is_unknown() {
    let mut fixture = ScheduleFixture::new(DYNAMIC, 4);
    assert!(
        fixture
            .schedule_clusters("a: {ready: true, pods: 9}, b: {ready: true}")
            .contains("capacity of cluster b is not known yet")
    );
    assert_eq!(
        fixture.schedule_clusters("a: {ready: true, pods: 9}, b: {ready: false}"),
        "a=4"
    );
}

#[test]
fn filter_rejects_new_clusters_with_untolerated_taints() {
    let format_tainted_clusters = |effect: &str| {
        format!("a: {{taints: [{{key: gpu, value: old, effect: {effect}}}]}}, b: {{}}")
    };
    for (toleration, effect, expected) in [
        ("{key: other, operator: Exists}", "NoSchedule", "b"),
        ("{key: other, operator: Exists}", "NoExecute", "b"),
        ("{key: other, operator: Exists}", "PreferNoSchedule", "a b"),
        ("{key: gpu, value: old}", "NoSchedule", "a b"),
        ("{key: gpu, value: new}", "NoSchedule", "b"),
        (
            "{key: gpu, operator: Exists, effect: NoExecute}",
            "NoSchedule",
            "b",
        ),
        ("{operator: Exists}", "NoExecute", "a b"),
        // Karmada would schedule to this cluster, and evict from it again.
        (
            "{operator: Exists, effect: NoExecute, tolerationSeconds: 60}",
            "NoExecute",
            "b",
        ),
    ] {
        let mut fixture = ScheduleFixture::new(&format!("clusterTolerations: [{toleration}]"), 1);
        assert_eq!(
            fixture.schedule_clusters(&format_tainted_clusters(effect)),
            expected,
            "{toleration} {effect}"
        );
    }
    let mut fixture = ScheduleFixture::new("", 1);
    assert_eq!(
        fixture.schedule_clusters("a: {}, b: {}, c: {ready: false}"),
        "a b"
    );
    assert_eq!(
        fixture.schedule_clusters(&format_tainted_clusters("NoExecute")),
        "a b"
    );
    assert_eq!(fixture.schedule_clusters("a: {ready: false}, b: {}"), "a b");
    fixture.evicted_clusters.push("a".into());
    assert_eq!(fixture.schedule_clusters("a: {}, b: {}"), "b");
}

#[test]
fn filter_rejects_cluster_without_kind_if_alternatives_exist() {
    let clusters = "a: {serves: Deployment}, b: {serves: DaemonSet}";
    assert_eq!(
        ScheduleFixture::new(EVEN, 2).schedule_clusters(clusters),
        "a=2"
    );
    assert_eq!(
        ScheduleFixture::new("", 2).schedule_clusters(clusters),
        "a b"
    );
}

#[test]
fn affinity_terms_fail_over_in_order_and_fail_back_on_rebalance() {
    let terms = "clusterAffinities: [{affinityName: main, clusterNames: [a]}, \
        {affinityName: spare, clusterNames: [b]}]";
    let mut fixture = ScheduleFixture::new(terms, 1);
    assert_eq!(fixture.schedule_clusters("a: {ready: false}, b: {}"), "b");
    assert_eq!(fixture.previous.affinity_name, "spare");
    assert_eq!(fixture.schedule_clusters("a: {}, b: {}"), "b");
    assert_eq!(
        fixture
            .clone()
            .request_rebalance()
            .schedule_clusters("a: {}, b: {}"),
        "a"
    );
    // Karmada never returns to an earlier term, even if the last one fails.
    assert_eq!(fixture.schedule_clusters("a: {}"), "a");
    let error = ScheduleFixture::new(terms, 1).schedule_clusters("a: {ready: false}");
    let expected = "main: no feasible cluster (a: the cluster is not ready); \
                    spare: no feasible cluster (a: the cluster is not listed in clusterNames)";
    assert_eq!(error, expected);
}

#[test]
fn overflow_tiers_scale_up_in_order_and_down_in_reverse() {
    let tiers = "overflowAffinities: [{affinityName: near, clusterNames: [b]}, \
        {affinityName: far, clusterNames: [c]}]";
    let mut fixture = ScheduleFixture::new(
        &format!(
            "{DYNAMIC}, clusterAffinities: [{{affinityName: own, clusterNames: [a], {tiers}}}]"
        ),
        3,
    );
    assert_eq!(
        fixture.schedule_clusters("a: {pods: 4}, b: {pods: 4}, c: {pods: 99}"),
        "a=3"
    );
    assert_eq!(
        fixture
            .set_replicas(10)
            .schedule_clusters("a: {pods: 1}, b: {pods: 4}, c: {pods: 99}"),
        "a=4 b=4 c=2"
    );
    assert_eq!(
        fixture
            .set_replicas(5)
            .schedule_clusters("a: {pods: 0}, b: {pods: 0}, c: {pods: 97}"),
        "a=4 b=1"
    );
}

#[test]
fn spread_constraints_limit_clusters_regions_zones_and_providers() {
    let clusters = "a: {region: eu, zones: [x], provider: p, pods: 1}, \
                    b: {region: eu, zones: [y1], provider: p, pods: 9}, \
                    c: {region: us, zones: [x], provider: p, pods: 5}, \
                    d: {region: us, zones: [z], provider: q, pods: 2}, \
                    e: {pods: 3}";
    let max_two_clusters = "{maxGroups: 2}";
    for (constraints, strategy, replicas, expected) in [
        (max_two_clusters.to_owned(), "", 1, "a b"),
        (
            "{minGroups: 6}".into(),
            "",
            1,
            "spreadConstraints require 6 clusters, but only 5 are feasible",
        ),
        (
            format!("{max_two_clusters}, {{spreadByField: region, minGroups: 2}}"),
            "",
            1,
            "a c",
        ),
        (
            "{maxGroups: 9}, {spreadByField: region, maxGroups: 1}".into(),
            "",
            1,
            "a b",
        ),
        (
            format!("{max_two_clusters}, {{spreadByField: region, minGroups: 3}}"),
            "",
            1,
            "spreadConstraints require 3 regions, but only 2 are feasible",
        ),
        (max_two_clusters.into(), DYNAMIC, 14, "b=9 c=5"),
        (
            max_two_clusters.into(),
            DYNAMIC,
            15,
            "the clusters that spreadConstraints allow have capacity for 14 of 15 replicas",
        ),
        // Karmada rejects the remaining cases, or ignores their bounds.
        ("{minGroups: 2}".into(), "", 1, "a b c d e"),
        (
            format!("{max_two_clusters}, {{spreadByField: provider, minGroups: 2}}"),
            "",
            1,
            "a d",
        ),
        (
            "{maxGroups: 3}, {spreadByField: zone, minGroups: 3}".into(),
            "",
            1,
            "a b d",
        ),
        (max_two_clusters.into(), EVEN, 4, "a=2 b=2"),
        (
            "{minGroups: 2, maxGroups: 3}".into(),
            AGGREGATED,
            4,
            "b=3 c=1",
        ),
    ] {
        let mut fixture = ScheduleFixture::new(
            &format!("spreadConstraints: [{constraints}], {strategy}"),
            replicas,
        );
        assert_eq!(
            fixture.schedule_clusters(clusters),
            expected,
            "{constraints} {strategy}"
        );
    }
}

#[test]
fn spread_retains_targets_and_replaces_only_removed_cluster() {
    let mut fixture = ScheduleFixture::new("spreadConstraints: [{minGroups: 2, maxGroups: 2}]", 1);
    assert_eq!(fixture.schedule_clusters("c: {}, d: {}"), "c d");
    assert_eq!(
        fixture.schedule_clusters("a: {}, b: {}, c: {}, d: {}"),
        "c d"
    );
    assert_eq!(fixture.schedule_clusters("a: {}, b: {}, d: {}"), "a d");
}

#[test]
fn split_completions_is_proportional_to_replicas() {
    let targets = [("a", 2), ("b", 1)].map(|(name, replicas)| TargetCluster {
        name: name.into(),
        replicas: Some(replicas),
    });
    assert_eq!(
        [9, 10, 3].map(|total| split_completions(total, &targets)),
        [[6, 3], [7, 3], [2, 1]]
    );
}

#[test]
fn explain_returns_reason_for_each_cluster() {
    let placement = format!(
        "clusterAffinity: {{exclude: [d]}}, {}",
        format_static_weights(&[("a", 9), ("b, e", 1)])
    );
    let clusters =
        build_clusters("a: {}, b: {}, c: {}, d: {}, e: {taints: [{key: k, effect: NoSchedule}]}");
    let decisions = ScheduleFixture::new(&placement, 2)
        .call_with_request(|request| explain_schedule(request, &clusters));
    let expected = [
        "the cluster matches the placement, and replicas are divided by weight",
        "the cluster is assigned 0 replicas",
        "no entry of staticWeightList matches the cluster",
        "the cluster is listed in exclude",
        "the cluster has the taint k:NoSchedule",
    ];
    assert_eq!(
        decisions
            .iter()
            .map(|decision| &decision.reason)
            .collect::<Vec<_>>(),
        expected
    );
}

fn build_timestamp(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap()
}

#[test]
fn eviction_is_due_after_toleration_expires() {
    let tainted = build_cluster(
        "a",
        parse_flow_map(
            "taints: [{key: down, effect: NoExecute, timeAdded: '1970-01-01T00:01:40Z'}]",
        ),
    );
    let cordoned = build_cluster(
        "a",
        parse_flow_map("taints: [{key: down, effect: NoSchedule}]"),
    );
    let format_toleration = |fields: &str| {
        format!("placement: {{clusterTolerations: [{{operator: Exists, {fields}}}]}}")
    };
    let format_application_failover =
        |fields: &str| format!("propagateDeps: true, failover: {{application: {{{fields}}}}}");
    let gracefully = Some(PurgeMode::Gracefully);
    let directly = Some(PurgeMode::Directly);
    for (policy, cluster, now, expected_purge_mode, expected_deadline) in [
        (String::new(), &cordoned, 999, None, None),
        (String::new(), &tainted, 0, gracefully, None),
        (
            "failover: {cluster: {purgeMode: Directly}}".into(),
            &tainted,
            100,
            directly,
            None,
        ),
        (format_toleration(""), &tainted, 9999, None, None),
        (
            format_toleration("tolerationSeconds: 30"),
            &tainted,
            129,
            None,
            Some(130),
        ),
        (
            format_toleration("tolerationSeconds: 30"),
            &tainted,
            130,
            gracefully,
            None,
        ),
        (
            format_toleration("tolerationSeconds: 9223372036854775807"),
            &tainted,
            130,
            None,
            None,
        ),
        (
            format_application_failover(""),
            &cordoned,
            349,
            None,
            Some(350),
        ),
        (
            format_application_failover(
                "purgeMode: Immediately, decisionConditions: {tolerationSeconds: 5}",
            ),
            &cordoned,
            55,
            directly,
            None,
        ),
    ] {
        let evictions = compute_evictions(
            &build_propagation_spec(parse_flow_map(&policy)),
            &[EvictionCandidate {
                cluster,
                unhealthy_since: Some(build_timestamp(50)),
            }],
            build_timestamp(now),
        );
        assert_eq!(
            (
                evictions.due.first().map(|due| due.purge_mode),
                evictions.next_deadline
            ),
            (expected_purge_mode, expected_deadline.map(build_timestamp)),
            "{policy} at {now}"
        );
    }
}

#[test]
fn majority_check_fails_when_most_probed_clusters_are_not_ready() {
    assert!(is_majority_ready(&build_clusters(
        "a: {ready: false}, b: {ready: true}"
    )));
    assert!(!is_majority_ready(&build_clusters(
        "a: {ready: false}, b: {ready: false}, c: {ready: true}, d: {}"
    )));
}

#[test]
fn taint_policy_adds_timestamps_and_removes_only_listed_taints() {
    let build_condition_match =
        |status| json!([{"conditionType": "Ready", "operator": "In", "statusValues": [status]}]);
    let spec = json!({
        "targetClusters": {"exclude": ["exempt"]},
        "addOnConditions": build_condition_match("False"),
        "removeOnConditions": build_condition_match("True"),
        "taints": [{"key": "down", "effect": "NoExecute"}],
    });
    let policy =
        TaintPolicy::from_object(&json!({"metadata": {"name": "p"}, "spec": spec})).unwrap();
    let compute_taints = |name, fields: &str| {
        json!(compute_desired_taints(
            &build_cluster(name, parse_flow_map(fields)),
            &[&policy],
            build_timestamp(60)
        ))
    };
    let build_down_taint = |time: &str| {
        let time_added = format!("1970-01-01T00:{time}Z");
        json!({"key": "down", "effect": "NoExecute", "timeAdded": time_added})
    };
    let unmanaged_taint = json!({"key": "own", "effect": "NoSchedule"});
    let all_taints = json!([unmanaged_taint, build_down_taint("00:05")]);
    assert_eq!(
        compute_taints("a", "ready: false"),
        json!([build_down_taint("01:00")])
    );
    assert_eq!(
        compute_taints("a", &format!("ready: false, taints: {all_taints}")),
        all_taints
    );
    assert_eq!(
        compute_taints("a", &format!("ready: true, taints: {all_taints}")),
        json!([unmanaged_taint])
    );
    assert_eq!(
        [
            compute_taints("a", ""),
            compute_taints("exempt", "ready: false")
        ],
        [json!([]), json!([])]
    );
}
