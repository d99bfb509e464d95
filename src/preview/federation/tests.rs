use serde_json::json;

use super::references::{list_references, resolve_explained_targets};
use super::relations::list_relations;
use super::*;
use crate::manifest::parse_yaml;
use crate::preview::diff::{DiffOptions, FleetDiff, compute_diff};
use crate::preview::lint::collect_findings;
use crate::preview::migration::{KarmadaExport, MigrationPlan};
use crate::preview::render::{ManifestFormat, RenderOutput};
use crate::preview::{InputMode, SecretVisibility, SourceLocations};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const TARGET: &str = "scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}";

/// `object` is `KIND/NAME`.
fn build_object(object: &str, spec: &str) -> Value {
    let (kind, name) = object.split_once('/').unwrap();
    let (api_version, namespace) = match kind {
        "Cluster" => ("cluster.karmada.io/v1alpha1", ""),
        "WorkloadRebalancer" => ("apps.karmada.io/v1alpha1", ""),
        "Deployment" | "DaemonSet" => ("apps/v1", "shop"),
        "Service" => ("v1", "shop"),
        "RolloutPolicy" => ("pennant.dev/v1alpha1", "shop"),
        "ServiceExport" | "ServiceImport" => ("multicluster.x-k8s.io/v1alpha1", "shop"),
        "MultiClusterService" => ("networking.karmada.io/v1alpha1", "shop"),
        "FederatedHPA" | "CronFederatedHPA" => ("autoscaling.karmada.io/v1alpha1", "shop"),
        _ => ("policy.karmada.io/v1alpha1", "shop"),
    };
    let metadata = format!("{{name: {name}, namespace: '{namespace}'}}");
    let text = format!(
        "{{apiVersion: {api_version}, kind: {kind}, metadata: {metadata}, spec: {{{spec}}}}}"
    );
    parse_yaml(&text).unwrap()
}

/// The clusters `eu` and `us`, and a Deployment and a Service named `web`, followed by `others`. Of
/// two objects with one key, the later is kept.
fn build_objects(others: &[(&str, &str)]) -> Vec<Value> {
    let containers = "containers: [{name: app, image: a, resources: {requests: {cpu: 1}}}]";
    let deployment = format!(
        "replicas: 2, selector: {{matchLabels: {{app: web}}}}, \
         template: {{metadata: {{labels: {{app: web}}}}, spec: {{{containers}}}}}"
    );
    let base = [
        ("Cluster/eu", ""),
        ("Cluster/us", ""),
        ("Deployment/web", &deployment),
        ("Service/web", "ports: [{port: 80}]"),
        (
            "PropagationPolicy/web",
            "resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}]",
        ),
    ];
    let specs: BTreeMap<_, _> = base.iter().chain(others).copied().collect();
    (specs.into_iter())
        .map(|(object, spec)| build_object(object, spec))
        .collect()
}

fn compute_offline_diff(before: Vec<Value>, after: Vec<Value>) -> FleetDiff {
    let options = DiffOptions {
        cluster_filter: None,
        secret_visibility: SecretVisibility::Masked,
        input_mode: InputMode::Offline,
        locations: &SourceLocations::default(),
        renderer: None,
    };
    compute_diff(before, after, NOW, options).0
}

fn format_changes(before: &[(&str, &str)], after: &[(&str, &str)]) -> Vec<String> {
    let diff = compute_offline_diff(build_objects(before), build_objects(after));
    assert_eq!(diff.diagnostics.errors, [""; 0]);
    assert_eq!(diff.waves, []);
    (diff.changes.iter())
        .map(|group| {
            format!(
                "{:?} {} {}",
                group.change.action,
                group.key,
                group.clusters.join(",")
            )
        })
        .collect()
}

#[test]
fn previews_move_replicas_into_the_autoscalers_range_without_a_rollout() {
    let rollout = (
        "RolloutPolicy/web",
        "resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}], waves: [{name: all}]",
    );
    let [raised, unchanged] =
        [5, 1].map(|min| format!("{TARGET}, minReplicas: {min}, maxReplicas: 9"));
    let objects = build_objects(&[("FederatedHPA/web", &raised)]);
    let plan_set = plan_with_autoscalers(objects, NOW, None);
    let planned = find_template(&plan_set, &build_object("Deployment/web", "").to_key());
    assert_eq!(
        planned.unwrap().plan.groups[0].manifests()[0].replicas,
        Some(5)
    );
    assert_eq!(
        format_changes(&[rollout], &[rollout, ("FederatedHPA/web", &raised)]),
        ["Update Deployment shop/web eu,us"]
    );
    assert_eq!(
        format_changes(&[], &[("FederatedHPA/web", &unchanged)]),
        [""; 0]
    );

    let invalid = build_objects(&[("FederatedHPA/web", &format!("{TARGET}, maxReplicas: 0"))]);
    let errors = compute_offline_diff(build_objects(&[]), invalid)
        .diagnostics
        .errors;
    assert!(errors[0].contains("spec.maxReplicas"), "{errors:?}");
}

#[test]
fn previews_show_the_derived_service_on_each_consumer() {
    let export = ("ServiceExport/web", "");
    let import = [
        export,
        ("ServiceImport/web", "type: ClusterSetIP"),
        (
            "PropagationPolicy/import",
            "resourceSelectors: [{apiVersion: multicluster.x-k8s.io/v1alpha1, kind: ServiceImport}], \
             placement: {clusterAffinity: {clusterNames: [us]}}",
        ),
    ];
    assert_eq!(
        format_changes(&[], &[export]),
        ["Create Service shop/derived-web eu,us"]
    );
    assert_eq!(
        format_changes(&[export], &[export, ("Service/web", "ports: [{port: 81}]")]),
        ["Update Service shop/derived-web eu,us"]
    );
    assert_eq!(
        format_changes(&[export], &import),
        [
            "Delete Service shop/derived-web eu",
            "Create ServiceImport shop/web us"
        ]
    );
    let plan_set = plan_with_autoscalers(build_objects(&import), NOW, None);
    for (cluster, is_expected) in [("eu", false), ("us", true)] {
        let mut text = Vec::new();
        let output = RenderOutput::new(&plan_set, Some(cluster), ManifestFormat::Yaml);
        output.write_all_members(&mut text).unwrap();
        assert_eq!(
            String::from_utf8(text)
                .unwrap()
                .contains("name: derived-web"),
            is_expected
        );
    }
}

#[test]
fn diff_reschedules_the_workloads_of_a_new_rebalancer() {
    let policy = (
        "PropagationPolicy/web",
        "resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}], placement: {replicaScheduling: {}}",
    );
    let rebalancer = (
        "WorkloadRebalancer/once",
        "workloads: [{apiVersion: apps/v1, kind: Deployment, namespace: shop, name: web}]",
    );
    let count_changes = |before: &[(&str, &str)]| {
        let mut before = build_objects(before);
        before.retain(|object| object.name() != "us");
        compute_offline_diff(before, build_objects(&[policy, rebalancer]))
            .changes
            .len()
    };
    assert_eq!(count_changes(&[policy]), 2);
    assert_eq!(count_changes(&[policy, rebalancer]), 0);
}

#[test]
fn lint_reports_references_that_have_no_effect() {
    let autoscaler = format!("{TARGET}, maxReplicas: 9");
    let with_metric = |metric: &str| format!("{autoscaler}, metrics: [{metric}]");
    let target = "target: {type: Utilization, averageUtilization: 50}";
    let memory = with_metric(&format!(
        "{{type: Resource, resource: {{name: memory, {target}}}}}"
    ));
    let container = with_metric(&format!(
        "{{type: ContainerResource, containerResource: {{name: cpu, container: proxy, {target}}}}}"
    ));
    let schedule = format!("{TARGET}, rules: [{{name: a, schedule: '@daily', targetReplicas: 1}}]");
    let priority = "resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}], \
                    schedulePriority: {priorityClassSource: KubePriorityClass, priorityClassName: high}";
    for (objects, expected) in [
        (
            &[
                ("FederatedHPA/web", autoscaler.as_str()),
                ("ServiceExport/web", ""),
            ][..],
            "",
        ),
        (
            &[(
                "FederatedHPA/web",
                &autoscaler.replace("name: web", "name: api"),
            )],
            "broken-reference spec.scaleTargetRef: Deployment shop/api does not exist",
        ),
        (
            &[(
                "FederatedHPA/web",
                &autoscaler.replace("apps/v1, kind: Deployment", "v1, kind: Service"),
            )],
            "Service shop/web cannot be scaled: its kind has no scale subresource",
        ),
        (
            &[("FederatedHPA/web", &memory)],
            "sets no memory request in container app",
        ),
        (
            &[("FederatedHPA/web", &container)],
            "has no container proxy",
        ),
        (
            &[
                ("FederatedHPA/web", &autoscaler),
                ("CronFederatedHPA/web", &schedule),
            ],
            "conflict spec.scaleTargetRef: FederatedHPA shop/web also scales Deployment shop/web",
        ),
        (
            &[("ServiceExport/db", "")],
            "metadata.name: Service shop/db does not exist",
        ),
        (
            &[("ServiceImport/web", "")],
            "ServiceExport shop/web does not exist",
        ),
        (
            &[("MultiClusterService/db", "types: [CrossCluster]")],
            "Service shop/db does not exist",
        ),
        (
            &[(
                "MultiClusterService/web",
                "types: [CrossCluster], consumerClusters: [{name: ap}]",
            )],
            "spec.consumerClusters: Cluster ap does not exist",
        ),
        (
            &[("PropagationPolicy/web", priority)],
            "PriorityClass high does not exist",
        ),
        (
            &[(
                "FederatedResourceQuota/all",
                "overall: {cpu: 9}, staticAssignments: [{clusterName: ap, hard: {cpu: 1}}]",
            )],
            "spec.staticAssignments[0].clusterName: Cluster ap does not exist",
        ),
        (
            &[(
                "PropagationPolicy/web",
                "resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}], \
                 placement: {clusterAffinity: {clusterNames: [eu, sus]}}",
            )],
            "spec.placement.clusterAffinity.clusterNames: Cluster sus does not exist",
        ),
        (
            &[(
                "OverridePolicy/web",
                "overrideRules: [{targetCluster: {exclude: [sus]}, \
                 overriders: {labelsOverrider: [{operator: add, value: {a: b}}]}}]",
            )],
            "spec.overrideRules[0].targetCluster.exclude: Cluster sus does not exist",
        ),
        (
            &[("FederatedResourceQuota/all", "overall: {cpu: 3}")],
            "not-placed spec.placement: Deployment shop/web: exceeds FederatedResourceQuota shop/all: cpu is limited to 3",
        ),
    ] {
        let plan_set = plan_with_autoscalers(build_objects(objects), NOW, None);
        let findings = collect_findings(
            &plan_set,
            &SourceLocations::default(),
            InputMode::Offline,
            None,
        );
        let lines: Vec<_> = (findings.iter().map(|located| &located.finding))
            .map(|finding| format!("{} {}: {}", finding.code, finding.field, finding.message))
            .collect();
        assert_eq!(lines.len(), usize::from(!expected.is_empty()), "{lines:?}");
        assert!(lines.concat().contains(expected), "{expected}: {lines:?}");
    }
}

#[test]
fn explanation_names_the_objects_that_act_on_a_template() {
    let schedule = "scaleTargetRef: {apiVersion: autoscaling.karmada.io/v1alpha1, kind: FederatedHPA, name: web}, \
                    rules: [{name: day, schedule: '@daily', targetMinReplicas: 3}]";
    let objects = build_objects(&[
        ("FederatedHPA/web", &format!("{TARGET}, maxReplicas: 9")),
        ("CronFederatedHPA/web", schedule),
        ("FederatedResourceQuota/all", "overall: {cpu: 9}"),
        (
            "MultiClusterService/web",
            "types: [CrossCluster], providerClusters: [{name: eu}]",
        ),
        ("ServiceExport/web", ""),
    ]);
    let plan_set = plan_with_autoscalers(objects, NOW, None);
    let references = list_references(&plan_set);
    let explain_object = |object: &str| {
        let key = build_object(object, "").to_key();
        let targets = resolve_explained_targets(&plan_set, &references, &key);
        let planned = find_template(&plan_set, targets.first().copied().unwrap_or(&key)).unwrap();
        let relations = list_relations(&plan_set, &references, planned);
        let mut lines = Vec::from_iter(
            relations
                .iter()
                .map(|(key, effect)| format!("{key} {effect}")),
        );
        lines.sort();
        lines
    };
    assert_eq!(
        explain_object("CronFederatedHPA/web"),
        [
            "CronFederatedHPA shop/web sets the FederatedHPA's bounds by the rules day (@daily)",
            "FederatedHPA shop/web keeps the replica count from 1 to 9",
            "FederatedResourceQuota shop/all counts cpu 4 of 9",
        ]
    );
    assert_eq!(
        explain_object("MultiClusterService/web"),
        [
            "MultiClusterService shop/web copies the endpoints of eu to all clusters",
            "ServiceExport shop/web creates Service shop/derived-web on clusters eu, us",
        ]
    );
    assert_eq!(
        explain_object("FederatedResourceQuota/all"),
        ["Deployment shop/web uses cpu 4 of 9"]
    );
}

#[test]
fn migration_adopts_shared_services_and_static_assignments() {
    let mut objects = build_objects(&[
        ("MultiClusterService/web", "types: [CrossCluster]"),
        (
            "FederatedResourceQuota/all",
            "overall: {pods: 9}, staticAssignments: [{clusterName: eu, hard: {pods: 2}}]",
        ),
    ]);
    let service = objects
        .iter_mut()
        .find(|object| object.kind() == "Service")
        .unwrap();
    service["metadata"]["labels"] = json!({
        "resourcetemplate.karmada.io/claimed-by": "MultiClusterService",
        "multiclusterservice.karmada.io/permanent-id": "1",
    });
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"namespace": "shop", "name": "all"}});
    let manifests = [
        service.clone(),
        quota,
        build_object("MultiClusterService/web", ""),
    ];
    let works = vec![
        json!({"metadata": {"namespace": "karmada-es-eu"}, "spec": {"workload": {"manifests": manifests}}}),
    ];
    let migration = MigrationPlan::new(KarmadaExport { objects, works }, NOW);
    assert_eq!(migration.unsupported, [""; 0]);
    let mut states: Vec<_> = (migration.members["eu"].iter())
        .map(|object| (object.key.kind(), object.is_desired()))
        .collect();
    states.sort();
    assert_eq!(
        states,
        [
            ("Deployment", true),
            ("ResourceQuota", true),
            ("Service", true)
        ]
    );
    assert!(!json!(migration.objects).to_string().contains("claimed-by"));
}

#[test]
fn lint_reports_unknown_names_in_a_replication_policy() {
    let example = [
        include_str!("../../../policies/databases/postgresql.yaml"),
        include_str!("../../../policies/databases/replication.yaml"),
        include_str!("../../../policies/databases/examples/multi-region.yaml"),
    ]
    .join("\n---\n");
    for (old, new, expected) in [
        ("", "", None),
        ("database: orders", "database: order", Some("spec.database")),
        (
            "Primary: eu-1",
            "Primary: eu-2",
            Some("spec.initialPrimary"),
        ),
        (
            "mode: Synchronous",
            "replaceData: [us-2]",
            Some("spec.replaceData"),
        ),
    ] {
        let documents = crate::manifest::parse_manifests("", &example.replace(old, new)).unwrap();
        let objects = (documents.into_iter().map(|document| document.object))
            .chain([build_object("Cluster/eu-1", "region: eu")]);
        let plan_set = plan_with_autoscalers(Vec::from_iter(objects), NOW, None);
        let findings = collect_findings(
            &plan_set,
            &SourceLocations::default(),
            InputMode::Offline,
            None,
        );
        let fields: Vec<_> = (findings.iter().map(|located| &*located.finding.field)).collect();
        assert_eq!(fields, Vec::from_iter(expected));
    }
}
