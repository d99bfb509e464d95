//! Previews of the shipped example, which share their code with the hub.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::api::binding::build_binding_manifest;
use crate::api::condition::ScheduledReason;
use crate::api::object::ObjectExt;
use crate::api::{self};
use crate::database::render::cross_cluster::validate_replicated_definition;
use crate::manifest;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::propagation::plan::{PropagationPlan, plan_all_objects};

const DEFINITION: &str = include_str!("../../../../../policies/databases/postgresql.yaml");
const SCRIPTS: &str = include_str!("../../../../../policies/databases/replication.yaml");
const EXAMPLE: &str = include_str!("../../../../../policies/databases/examples/multi-region.yaml");

fn load_objects(texts: &[&str]) -> Vec<Value> {
    let documents = (texts.iter()).flat_map(|text| manifest::parse_manifests("", text).unwrap());
    let clusters = ["ap", "eu", "us"].map(|region| {
        json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": format!("{region}-1")},
            "spec": {"region": region},
        })
    });
    documents
        .map(|document| document.object)
        .chain(clusters)
        .collect()
}

fn plan_database(objects: Vec<Value>) -> PropagationPlan {
    let mut templates = plan_all_objects(objects, Timestamp::UNIX_EPOCH)
        .templates
        .into_iter();
    templates
        .find(|entry| api::DATABASE.matches_key(&entry.template.key))
        .unwrap()
        .plan
}

fn list_object_names(plan: &PropagationPlan) -> Vec<String> {
    let manifests = plan.find_group("us-1").unwrap().manifests().iter();
    manifests
        .map(|manifest| format!("{}/{}", manifest.key.kind(), manifest.key.name()))
        .collect()
}

/// Returns the error of `cluster` under an override of `selector` for that cluster.
fn find_override_error(cluster: &str, selector: &str, overriders: &str) -> Option<String> {
    let policy = format!(
        "{{apiVersion: policy.karmada.io/v1alpha1, kind: OverridePolicy, metadata: {{name: a, \
         namespace: default}}, spec: {{resourceSelectors: [{selector}], overrideRules: \
         [{{targetCluster: {{clusterNames: [{cluster}]}}, overriders: {overriders}}}]}}}}"
    );
    let plan = plan_database(load_objects(&[DEFINITION, SCRIPTS, EXAMPLE, &policy]));
    assert!(!plan.find_group("ap-1").unwrap().is_suspended());
    plan.find_group(cluster)
        .unwrap()
        .get_error_message()
        .map(str::to_owned)
}

#[test]
fn policy_adds_only_the_scripts_and_the_peer_service() {
    let mut objects = load_objects(&[DEFINITION, SCRIPTS, EXAMPLE]);
    let mut names = list_object_names(&plan_database(objects.clone()));
    objects.retain(|object| object.kind() != "ReplicationPolicy");
    let independent = list_object_names(&plan_database(objects));
    names.retain(|name| !independent.contains(name));
    assert_eq!(
        names,
        [
            "Service/orders-postgresql-peer",
            "ConfigMap/orders-postgresql-replication"
        ]
    );

    let plan = plan_database(load_objects(&[DEFINITION, EXAMPLE]));
    let message = plan.groups[0].get_error_message().unwrap();
    assert!(
        message.contains("apply policies/databases/replication.yaml"),
        "{message}"
    );
}

#[test]
fn override_that_a_standby_could_not_run_with_is_rejected() {
    let database = "{apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster}";
    let config_map = "{apiVersion: v1, kind: ConfigMap, name: orders-postgresql-config}";
    let set_parameter = |name: &str| {
        format!(
            "{{annotationsOverrider: [{{operator: add, value: {{postgresql.pennant.dev/{name}: '64'}}}}]}}"
        )
    };
    let set_field = |path: &str, value: &str| {
        format!("{{plaintext: [{{operator: add, path: {path}, value: {value}}}]}}")
    };
    assert_eq!(
        find_override_error("us-1", database, &set_parameter("work_mem")),
        None
    );
    for (selector, overriders, field) in [
        (
            database,
            set_parameter("max_connections"),
            "max_connections",
        ),
        (
            database,
            set_field("/spec/clusterVersionRef", "other"),
            "spec.clusterVersionRef",
        ),
        (
            database,
            set_field("/spec/componentSpecs/0/issuer", "{name: UserProvided}"),
            "issuer.name",
        ),
        (
            config_map,
            set_field("/data/postgresql.conf", "MAX_WAL_SENDERS = 4"),
            "max_wal_senders",
        ),
    ] {
        let message = find_override_error("us-1", selector, &overriders).unwrap_or_default();
        assert!(
            message.contains(&format!("{field}: cannot be overridden")),
            "{field}: {message}"
        );
    }
}

#[test]
fn only_the_patroni_definition_can_be_replicated() {
    let validate_example = |texts: [&str; 2]| {
        let objects = load_objects(&texts);
        let find_object = |kind: api::KnownResource| {
            (objects
                .iter()
                .find(|object| kind.matches_key(&object.to_key())))
            .unwrap()
        };
        validate_replicated_definition(
            find_object(api::DATABASE),
            find_object(api::CLUSTER_DEFINITION),
        )
    };
    validate_example([DEFINITION, EXAMPLE]).unwrap();
    let error = validate_example([
        include_str!("../../../../../policies/databases/redis.yaml"),
        include_str!("../../../../../policies/databases/examples/redis.yaml"),
    ]);
    assert!(error.unwrap_err().to_string().contains("postgresql.yaml"));
}

#[test]
fn placement_change_retains_the_primary() {
    let mut objects = load_objects(&[DEFINITION, SCRIPTS, EXAMPLE]);
    let binding = plan_database(objects.clone()).binding.unwrap();
    objects.push(build_binding_manifest(
        &api::DATABASE.build_key("default", "orders"),
        &binding,
    ));
    let policy = objects
        .iter_mut()
        .find(|object| object.kind() == "PropagationPolicy")
        .unwrap();
    policy["spec"]["placement"] = json!({"clusterAffinity": {"clusterNames": ["us-1"]}});
    let plan = plan_database(objects);
    assert_eq!(
        plan.binding.unwrap().list_target_clusters(),
        ["eu-1", "us-1"]
    );
    assert!(
        plan.scheduled.is_true() && plan.scheduled.has_reason(ScheduledReason::PrimaryRetained)
    );
}

#[test]
fn primary_moves_to_the_last_wave() {
    let mut waves = [(0, vec!["ap", "eu"]), (1, vec!["us"]), (2, vec![])];
    CompiledRolloutPolicy::defer_clusters(&mut waves, &["eu".to_owned()]);
    assert_eq!(waves, [(0, vec!["ap"]), (1, vec!["eu", "us"]), (2, vec![])]);
}
