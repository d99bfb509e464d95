//! Plans 1,000 PostgreSQL databases, sized per region, for 100 members in three regions.

use std::hint::black_box;
use std::time::Instant;

use jiff::Timestamp;
use pennant::api::object::ObjectExt;
use pennant::database::render::{GenerationInputs, MemberSecretRecord};
use pennant::manifest;
use pennant::propagation::plan::{
    DatabaseTask, DependentDemand, ObservedState, PlanContext, PlanInput, PropagationPlan,
    ResourceTemplate, plan_all_objects, plan_template,
};
use serde_json::{Value, json};

const DATABASE_COUNT: usize = 1_000;
const MEMBER_COUNT: usize = 100;

fn build_objects() -> Vec<Value> {
    let parse = |text| {
        manifest::parse_manifests("", text)
            .unwrap()
            .into_iter()
            .map(|document| document.object)
    };
    let mut objects: Vec<_> =
        parse(include_str!("../../policies/databases/postgresql.yaml")).collect();
    for mut object in parse(include_str!(
        "../../policies/databases/examples/postgresql.yaml"
    )) {
        if let Some(selector) = object
            .pointer_mut("/spec/resourceSelectors/0")
            .and_then(Value::as_object_mut)
        {
            selector.remove("name");
            objects.push(object);
            continue;
        }
        objects.extend((0..DATABASE_COUNT).map(|index| {
            object["metadata"]["name"] = format!("orders-{index}").into();
            object.clone()
        }));
    }
    objects.extend((0..MEMBER_COUNT).map(|index| {
        let region = ["eu", "us", "ap"][index % 3];
        json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": format!("member-{index:03}")},
            "spec": {"region": region},
        })
    }));
    objects
}

fn plan_database(context: &PlanContext, template: &ResourceTemplate) -> PropagationPlan {
    plan_template(
        context,
        &PlanInput {
            template,
            prior_binding: None,
            dependent_demand: &DependentDemand::default(),
            crd_uid: "",
            get_observed_state: &|_: &str| ObservedState::default(),
            now: Timestamp::now(),
        },
    )
}

fn count_target_clusters(plan: &PropagationPlan) -> usize {
    plan.groups
        .iter()
        .filter(|group| !group.manifests().is_empty())
        .map(|group| group.clusters.len())
        .sum()
}

pub fn run_benchmark() {
    let objects = build_objects();
    let start_time = Instant::now();
    let fleet_plan = plan_all_objects(objects, Timestamp::now());
    println!(
        "preview, with placeholders, on all cores: {:.2?}",
        start_time.elapsed()
    );
    assert_eq!(
        fleet_plan
            .templates
            .iter()
            .map(|entry| count_target_clusters(&entry.plan))
            .sum::<usize>(),
        DATABASE_COUNT * MEMBER_COUNT
    );

    let mut context = fleet_plan.context;
    context.hub_cluster_uid = Some("benchmark".into());
    let matched_templates = fleet_plan
        .templates
        .into_iter()
        .filter(|entry| entry.plan.policy.is_some());
    let databases: Vec<_> = matched_templates.map(|entry| entry.template).collect();
    for database in &databases {
        for (member, task) in plan_database(&context, database).expansion.database.tasks {
            let DatabaseTask::Adopt {
                rendered_database, ..
            } = task
            else {
                panic!("expected only Adopt tasks for a new database")
            };
            let seed = std::array::from_fn(|_| fastrand::u8(..));
            let inputs = GenerationInputs {
                now: Timestamp::now(),
                seed,
                generate_key: rcgen::KeyPair::generate,
            };
            let secret =
                MemberSecretRecord::from_member_objects(&rendered_database, &[], None, &inputs)
                    .unwrap()
                    .to_secret(&database.key, &member);
            context
                .catalog
                .insert(&secret.to_key(), &secret.to_string().into());
        }
    }
    let start_time = Instant::now();
    let target_count: usize = databases
        .iter()
        .map(|database| count_target_clusters(&black_box(plan_database(&context, database))))
        .sum();
    println!(
        "hub, with per-member passwords, on one thread: {:.2?}",
        start_time.elapsed()
    );
    assert_eq!(target_count, DATABASE_COUNT * MEMBER_COUNT);
}
