//! Tests of the application expander, through the planner of a hub.

use jiff::Timestamp;
use ring::hmac;
use serde_json::json;

use super::*;
use crate::api::APPLICATION;
use crate::application::references::ApiTests;
use crate::propagation::plan::{
    DependentDemand, ObservedState, PlanContext, PlanInput, PropagationPlan, ResourceTemplate,
    plan_all_objects, plan_template,
};

struct HubFixture {
    context: PlanContext,
    template: ResourceTemplate,
    last_version: u64,
    /// Those of the outputs to store.
    api_tests: ApiTests,
}

impl HubFixture {
    /// An Application on 100 members in three regions, whose values have the region. Each member
    /// serves an API of its own.
    fn new(has_rollout_policy: bool) -> Self {
        let metadata = json!({"name": "web", "namespace": "shop"});
        let build_policy = |api_version: &str, kind: &str, mut spec: Value| {
            spec["resourceSelectors"] =
                json!([{"apiVersion": APPLICATION.api_version, "kind": "Application"}]);
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
        };
        let helm = json!({"repository": "https://example.com", "chart": "web", "version": "1.0.0"});
        let patch =
            json!({"operator": "add", "path": "/spec/values/region", "value": "${cluster.region}"});
        let rules =
            json!({"overrideRules": [{"variables": true, "overriders": {"plaintext": [patch]}}]});
        let mut objects = vec![
            json!({
                "apiVersion": APPLICATION.api_version,
                "kind": "Application",
                "metadata": metadata,
                "spec": {"source": {"helm": helm}, "values": {"tag": "1"}},
            }),
            build_policy(
                "policy.karmada.io/v1alpha1",
                "PropagationPolicy",
                json!({"placement": {}}),
            ),
            build_policy("policy.karmada.io/v1alpha1", "OverridePolicy", rules),
        ];
        let waves = json!({"waves": [{"name": "all"}]});
        objects.extend(
            has_rollout_policy
                .then(|| build_policy(APPLICATION.api_version, "RolloutPolicy", waves)),
        );
        objects.extend((0..100).map(|index| {
            json!({
                "apiVersion": "cluster.karmada.io/v1alpha1",
                "kind": "Cluster",
                "metadata": {"name": format!("m{index}")},
                "spec": {"region": format!("r{}", index % 3)},
                "status": {
                    "kubernetesVersion": "v1.34.0",
                    "apiEnablements": [{"groupVersion": format!("g{index}.example.com/v1")}],
                },
            })
        }));
        let mut plan_set = plan_all_objects(objects, Timestamp::UNIX_EPOCH);
        plan_set.context.hub_cluster_uid = Some("hub".into());
        let hash_key = hmac::Key::new(hmac::HMAC_SHA256, b"key");
        plan_set.context.applications = ApplicationCatalog::from_hash_key(hash_key);
        Self {
            context: plan_set.context,
            template: plan_set.templates.remove(0).template,
            last_version: 0,
            api_tests: Some(Default::default()),
        }
    }

    fn compute_plan(&self) -> PropagationPlan {
        let input = PlanInput {
            template: &self.template,
            prior_binding: None,
            dependent_demand: &DependentDemand::default(),
            crd_uid: "",
            get_observed_state: &|_| ObservedState::default(),
            now: Timestamp::UNIX_EPOCH,
        };
        plan_template(&self.context, &input)
    }

    /// Stores an output with `objects` at `target`, and returns the keys of its Secrets.
    fn store_output(&mut self, target: &ObjectKey, objects: Vec<Value>) -> Vec<ObjectKey> {
        let output = RenderOutput {
            objects,
            api_tests: self.api_tests.clone(),
            ..RenderOutput::default()
        };
        let secrets = storage::encode_output(&self.template.key, target, &output).unwrap();
        for secret in &secrets {
            self.last_version += 1;
            let json = secret.to_string().into();
            (self.context.applications).insert(&secret.to_key(), &json, self.last_version);
        }
        secrets.iter().map(ObjectExt::to_key).collect()
    }

    /// Sorted by region.
    fn list_task_targets(&self) -> Vec<ObjectKey> {
        let mut tasks = self.compute_plan().expansion.application.tasks;
        tasks.sort_by_key(|task| task.request.values["region"].to_string());
        tasks.into_iter().map(|task| task.target).collect()
    }

    fn count_rendered_clusters(&self) -> usize {
        let groups = self.compute_plan().groups.into_iter();
        groups
            .filter(|group| !group.is_suspended())
            .map(|group| group.clusters.len())
            .sum()
    }
}

fn build_config_map(name: &str, text: &str) -> Value {
    let metadata = json!({"name": name, "namespace": "shop"});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"text": text}})
}

#[test]
fn hundred_members_in_three_regions_need_three_renders_and_one_revision() {
    for (has_rollout_policy, expected_counts) in [(false, [34, 67, 100]), (true, [0, 0, 100])] {
        let mut hub = HubFixture::new(has_rollout_policy);
        let targets = hub.list_task_targets();
        let rendered_counts = targets.iter().map(|target| {
            hub.store_output(target, vec![build_config_map("settings", target.name())]);
            hub.count_rendered_clusters()
        });
        assert_eq!(rendered_counts.collect::<Vec<_>>(), expected_counts);
        assert_eq!(
            (
                hub.list_task_targets().len(),
                hub.compute_plan().groups.len()
            ),
            (0, 3)
        );
    }
}

#[test]
fn output_serves_only_members_with_equal_results_of_its_api_tests() {
    let tests = [
        ("g0.example.com/v1".to_owned(), true),
        ("g3.example.com/v1".to_owned(), false),
    ];
    // The first output is that of `m0`. Its region has 33 more members, and the others need one each.
    for (api_tests, expected_task_count) in [(Some(tests.into()), 2 + 2), (None, 33 + 2)] {
        let mut hub = HubFixture::new(false);
        hub.api_tests = api_tests;
        let target = hub.list_task_targets().remove(0);
        hub.store_output(&target, vec![build_config_map("settings", "text")]);
        assert_eq!(hub.count_rendered_clusters(), 1);
        assert_eq!(hub.list_task_targets().len(), expected_task_count);
    }
}

#[test]
fn output_is_stored_in_chunks_and_rendered_again_if_one_is_missing() {
    let mut hub = HubFixture::new(false);
    let target = hub.list_task_targets().remove(0);
    let mut random = fastrand::Rng::with_seed(1);
    let text: String = (0..800_000).map(|_| random.alphanumeric()).collect();
    let keys = hub.store_output(&target, vec![build_config_map("large", &text)]);
    assert_eq!(keys.iter().position(|key| *key == target), Some(1));
    hub.context.applications.remove(&keys[0]);
    assert!(hub.list_task_targets().contains(&target));
    hub.store_output(&target, vec![build_config_map("large", &text)]);
    let plan = hub.compute_plan();
    assert!(plan.find_group("m0").unwrap().manifests()[0].parse_object()["data"]["text"] == text);
}

#[test]
fn eviction_retains_used_and_newest_outputs() {
    let mut hub = HubFixture::new(false);
    let prefix = storage::format_output_prefix(&hub.template.key);
    let keys: Vec<_> = (0..9)
        .map(|index| SECRET.build_key("pennant-system", &format!("{prefix}{index}")))
        .collect();
    for key in &keys {
        hub.store_output(key, Vec::new());
    }
    let used_keys = BTreeSet::from([keys[0].clone()]);
    let evicted = hub
        .context
        .applications
        .evict_unused_outputs(&hub.template.key, &used_keys);
    assert_eq!(evicted, [keys[2].clone(), keys[1].clone()]);
}

#[test]
fn hook_job_loses_ttl_and_duplicate_object_fails_cluster() {
    let mut hub = HubFixture::new(false);
    let targets = hub.list_task_targets();
    let metadata = json!({"name": "migrate", "namespace": "shop", "annotations": {"helm.sh/hook": "pre-install"}});
    let spec = json!({"ttlSecondsAfterFinished": 0});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec});
    hub.store_output(&targets[0], vec![job]);
    hub.store_output(
        &targets[1],
        vec![build_config_map("a", "1"), build_config_map("a", "2")],
    );
    let plan = hub.compute_plan();
    let hook = &plan.find_group("m0").unwrap().manifests()[0];
    assert!(hook.hook.unwrap().is_deleted_on_success && !hook.json().contains("ttl"));
    let error = plan.find_group("m1").unwrap().get_error_message();
    assert_eq!(error, Some("ConfigMap shop/a is rendered twice"));
}

#[test]
fn cycle_search_reports_only_cycles_through_application() {
    let build_key = |name: &str| APPLICATION.build_key("shop", name);
    let mut catalog = ApplicationCatalog::default();
    for (name, dependency) in [("b", "c"), ("c", "d"), ("d", "b")] {
        let bundle = json!({"digest": format!("sha256:{:064}", 0)});
        let object = json!({
            "apiVersion": APPLICATION.api_version,
            "kind": "Application",
            "metadata": {"name": name, "namespace": "shop"},
            "spec": {"source": {"bundle": bundle}, "dependsOn": [{"name": dependency}]},
        });
        catalog.insert(&build_key(name), &object.to_string().into(), 0);
    }
    let find_cycle = |name, dependency| {
        catalog.find_dependency_cycle(
            &build_key(name),
            &[build_key(dependency)],
            &mut BTreeSet::new(),
        )
    };
    assert_eq!(find_cycle("a", "b"), None);
    assert_eq!(find_cycle("a", "a").unwrap(), ["a", "a"].map(build_key));
    assert_eq!(
        find_cycle("b", "c").unwrap(),
        ["b", "c", "d", "b"].map(build_key)
    );
}
