//! Expands an application: looks up the stored output of each distinct render request, substitutes
//! each member's generated values, and applies the overrides of the rendered objects.

mod catalog;
mod deletion_hooks;
mod hook;
mod limits;
mod manifests;
mod record;
pub(crate) mod storage;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::Value;

pub(crate) use self::catalog::ApplicationCatalog;
use self::deletion_hooks::DeletionHooks;
pub(crate) use self::hook::HookSettings;
pub(crate) use self::limits::{build_role_key, get_bound_role};
use self::manifests::ManifestBuilder;
pub(crate) use self::record::{ADOPTED_CLUSTERS_ANNOTATION, ReleaseRecord};
use super::expander::{Expander, ExpansionInput, ExpansionPlan};
use super::{RenderGroup, RenderOutcome, RevisionState, SuspendReason, TemplateUsage};
use crate::api::application::{ApplicationSpec, get_reference_namespace};
use crate::api::cluster::Cluster;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::api::{FieldError, SECRET, budget};
use crate::application::{MemberValues, RenderOutput, RenderRequest, build_render_request, bundle};
use crate::manifest;
use crate::propagation::overrides::{self, OverriddenObject};

/// The application-specific results of a plan. Empty for any other template.
#[derive(Clone, Default)]
pub(crate) struct ApplicationPlan {
    /// The renders and generated values that are not stored yet.
    pub(crate) tasks: Vec<ApplicationTask>,
    /// The applications that must be healthy on a member before a revision starts there.
    pub(crate) dependencies: Vec<ObjectKey>,
    /// Set by the hub before the dispatch. While it is `None`, no member object is deleted.
    pub(crate) deletion_hooks: Option<Arc<DeletionHooks>>,
}

/// Renders `request`, and stores the output or one member's generated values.
#[derive(Clone)]
pub(crate) struct ApplicationTask {
    /// The Secret to write.
    pub(crate) target: ObjectKey,
    pub(crate) request: Arc<RenderRequest>,
    /// Set if the output is stored, and a member's values for it are not.
    pub(crate) member: Option<MemberValuesTask>,
}

/// The stored state from which the generated values of one member are completed.
#[derive(Clone)]
pub(crate) struct MemberValuesTask {
    pub(crate) cluster: String,
    pub(crate) output: Arc<RenderOutput>,
    pub(crate) stored_values: MemberValues,
    /// The resource version of the target, if it exists.
    pub(crate) secret_version: Option<u64>,
}

/// Renders one application for its clusters.
pub(super) struct ApplicationRenderer<'a> {
    expansion: ExpansionInput<'a>,
    key: &'a ObjectKey,
    /// Set if `dependsOn` has a cycle.
    dependency_error: Option<String>,
    task_targets: HashSet<ObjectKey>,
    /// Whether a reachable cluster waits for a task that has not failed.
    has_pending_cluster: bool,
    plan: ExpansionPlan,
}

impl Expander for ApplicationRenderer<'_> {
    fn render_groups(
        &mut self,
        overridden: OverriddenObject,
        clusters: Vec<Arc<Cluster>>,
        usage: &mut TemplateUsage,
    ) -> Vec<RenderGroup> {
        let mut object = overridden.object;
        overrides::remove_override_annotations(&mut object);
        let mut groups = match self.decode_spec(&object) {
            Ok(spec) => self.render_spec(&object, &spec, clusters, usage),
            Err(error) => vec![RenderGroup::from_error(clusters, &error)],
        };
        for group in &mut groups {
            if budget::get_plan_error().is_none() {
                group.applied_rules.clone_from(&overridden.applied_rules);
                group.charge_plan_memory();
            }
        }
        groups
    }

    fn finish_expansion(self: Box<Self>, groups: &mut [RenderGroup]) -> ExpansionPlan {
        let ExpansionInput { context, input, .. } = self.expansion;
        let target = input.template.as_selector_target();
        // Each render that completed separately would otherwise start a revision of its own.
        if self.has_pending_cluster
            && context
                .rollout_policies
                .find_gating_policy(target)
                .is_some()
        {
            for group in groups
                .iter_mut()
                .filter(|group| !group.manifests().is_empty())
            {
                let reason = SuspendReason::new("waiting for the renders of the other clusters");
                group.outcome = RenderOutcome::Suspended(reason);
            }
        }
        self.plan
    }
}

impl<'a> ApplicationRenderer<'a> {
    pub(super) fn new(expansion: ExpansionInput<'a>) -> Self {
        let key = &expansion.input.template.key;
        let mut plan = ExpansionPlan::default();
        let dependencies = ApplicationSpec::from_object(expansion.template)
            .map(|spec| spec.list_dependency_keys(key))
            .unwrap_or_default();
        let catalog = &expansion.context.applications;
        let cycle = catalog.find_dependency_cycle(key, &dependencies, &mut plan.input_keys);
        plan.application.dependencies = dependencies;
        plan.input_keys.insert(storage::build_hooks_key(key));
        if key.namespace().is_empty() && expansion.scheduling.has_propagate_deps() {
            let message = "has no effect on a ClusterApplication";
            plan.add_warning(FieldError::new("the policy's propagateDeps", message));
        }
        Self {
            expansion,
            key,
            dependency_error: cycle.map(|cycle| {
                let names: Vec<_> = cycle.iter().map(ObjectKey::to_string).collect();
                format!("spec.dependsOn has a cycle: {}", names.join(" -> "))
            }),
            task_targets: HashSet::new(),
            has_pending_cluster: false,
            plan,
        }
    }

    fn decode_spec(&self, object: &Value) -> Result<ApplicationSpec, String> {
        if let Some(error) = &self.dependency_error {
            return Err(error.clone());
        }
        if object["spec"]["dependsOn"] != self.expansion.template["spec"]["dependsOn"] {
            return Err("spec.dependsOn: cannot be overridden".into());
        }
        ApplicationSpec::from_object(object).map_err(|errors| errors.to_string())
    }

    /// Groups `clusters` by their render request, and renders each group.
    fn render_spec(
        &mut self,
        object: &Value,
        spec: &ApplicationSpec,
        clusters: Vec<Arc<Cluster>>,
        usage: &mut TemplateUsage,
    ) -> Vec<RenderGroup> {
        let context = self.expansion.context;
        self.plan
            .input_keys
            .extend(list_source_keys(self.key, spec));
        let mut groups = Vec::new();
        let mut requests: IndexMap<Result<String, String>, (_, Vec<_>)> = IndexMap::new();
        for cluster in clusters {
            if !context.is_preview() && cluster.status.kubernetes_version.is_empty() {
                let reason = SuspendReason::new("waiting for the member's version and APIs");
                groups.push(RenderGroup::from_suspension(vec![cluster], reason));
                continue;
            }
            let mut get_object = |key: &ObjectKey| {
                self.plan.input_keys.insert(key.clone());
                context.get_object(key)
            };
            let request = (budget::check_cpu_time().map_err(String::from))
                .and_then(|()| build_render_request(object, spec, &cluster, &mut get_object));
            let (class, render) = match request {
                Ok(request) => {
                    let location = context.applications.locate_output(self.key, &request);
                    (Ok(location.equivalence_class), Ok((location.key, request)))
                }
                Err(error) => (Err(error.clone()), Err(error)),
            };
            let (_, clusters) = requests.entry(class).or_insert((render, Vec::new()));
            clusters.push(cluster);
        }
        for (render, clusters) in requests.into_values() {
            let (output_key, request) = match render {
                Ok((output_key, request)) => (output_key, Arc::new(request)),
                Err(error) => {
                    groups.push(RenderGroup::from_error(clusters, &error));
                    continue;
                }
            };
            match self.resolve_output(output_key, &request, &clusters) {
                Ok(output) => groups.extend(self.render_output(&request, &output, clusters, usage)),
                Err(reason) => groups.push(RenderGroup::from_suspension(clusters, reason)),
            }
        }
        groups
    }

    /// Adds `task`, and returns why the `clusters` that need its result are suspended.
    fn add_task(&mut self, task: ApplicationTask, clusters: &[Arc<Cluster>]) -> SuspendReason {
        let error = (self.expansion.context.applications.task_errors).get(&task.target);
        let reason = match (error, &task.member) {
            (Some(error), _) => SuspendReason::from_error(error),
            (None, Some(_)) => SuspendReason::new("waiting for the generated values to be stored"),
            (None, None) => SuspendReason::new("waiting for the render"),
        };
        self.has_pending_cluster |= error.is_none()
            && (task.member.is_none() || clusters.iter().any(|cluster| !cluster.is_not_ready()));
        if self.task_targets.insert(task.target.clone()) {
            self.plan.application.tasks.push(task);
        }
        reason
    }

    fn resolve_output(
        &mut self,
        output_key: ObjectKey,
        request: &Arc<RenderRequest>,
        clusters: &[Arc<Cluster>],
    ) -> Result<Arc<RenderOutput>, SuspendReason> {
        self.plan.input_keys.insert(output_key.clone());
        let output = self.expansion.context.applications.get_output(&output_key);
        output.map_err(SuspendReason::from_error)?.ok_or_else(|| {
            let task = ApplicationTask {
                target: output_key,
                request: request.clone(),
                member: None,
            };
            self.add_task(task, clusters)
        })
    }

    fn render_output(
        &mut self,
        request: &Arc<RenderRequest>,
        output: &Arc<RenderOutput>,
        clusters: Vec<Arc<Cluster>>,
        usage: &mut TemplateUsage,
    ) -> Vec<RenderGroup> {
        let adopted_clusters = self
            .expansion
            .template
            .get_annotation(ADOPTED_CLUSTERS_ANNOTATION);
        let record = ReleaseRecord {
            chart: output.chart_name.clone(),
            chart_version: output.chart_version.clone(),
            app_version: output.app_version.clone(),
            adopted_clusters: adopted_clusters.unwrap_or_default().to_owned(),
        };
        let mut groups = Vec::new();
        let is_namespaced = !self.key.namespace().is_empty();
        for (cluster_scoped_kinds, clusters) in
            partition_by_custom_kinds(output, is_namespaced, clusters)
        {
            let _budget = budget::fork_render();
            let builder = ManifestBuilder {
                expansion: self.expansion,
                output,
                record: &record,
                namespace: &request.namespace,
                cluster_scoped_kinds,
            };
            let objects = builder.list_shared_objects();
            let shared_objects = objects.iter().flatten().map(AsRef::as_ref);
            for clusters in self
                .expansion
                .partition_clusters(shared_objects, clusters, usage)
            {
                let _budget = budget::fork_render();
                let shared_manifests = match builder.render_shared_objects(&objects, &clusters[0]) {
                    Ok(manifests) => manifests,
                    Err(reason) => {
                        groups.push(RenderGroup::from_suspension(clusters, reason));
                        continue;
                    }
                };
                // Each member has its own generated values, and therefore its own group.
                let group_size = if output.has_generated_values() {
                    1
                } else {
                    clusters.len()
                };
                for clusters in clusters.chunks(group_size) {
                    let _budget = budget::fork_render();
                    let group = self
                        .resolve_generated_objects(request, output, clusters)
                        .and_then(|generated| {
                            builder.build_group(&shared_manifests, generated, clusters, usage)
                        });
                    groups.push(group.unwrap_or_else(|reason| {
                        RenderGroup::from_suspension(clusters.to_vec(), reason)
                    }));
                }
            }
        }
        groups
    }

    /// The objects that have generated values, with their indices and the values of `clusters[0]`.
    fn resolve_generated_objects(
        &mut self,
        request: &Arc<RenderRequest>,
        output: &Arc<RenderOutput>,
        clusters: &[Arc<Cluster>],
    ) -> Result<Vec<(usize, Value)>, SuspendReason> {
        let context = self.expansion.context;
        let indices = (0..output.objects.len()).filter(|index| output.is_generated(*index));
        if context.is_preview() || !output.has_generated_values() {
            return Ok(indices
                .map(|index| (index, output.substitute_placeholders(index)))
                .collect());
        }
        let cluster = &clusters[0].name;
        let target = storage::build_values_key(self.key, cluster);
        self.plan.input_keys.insert(target.clone());
        let (stored_values, secret_version) =
            (context.applications.get_values(&target)).map_err(SuspendReason::from_error)?;
        let objects =
            indices.map(|index| Some((index, output.substitute_object(index, &stored_values)?)));
        let (renewal_time, now) = (stored_values.get_renewal_time(), self.expansion.input.now);
        let is_renewal_due = renewal_time.is_some_and(|time| time <= now);
        let is_outdated = match self.expansion.gate.get_revision_state() {
            RevisionState::Current => is_renewal_due || output.has_outdated_values(&stored_values),
            // A renewal is a new revision, which would repeat the one that failed or was undone.
            RevisionState::Stopped => {
                if is_renewal_due {
                    let message = "expire soon, and are not renewed until the application is \
                                   updated or its rollout is retried";
                    (self.plan).add_warning(FieldError::new("the generated certificates", message));
                }
                output.has_outdated_values(&stored_values)
            }
            // Two revisions would otherwise replace each other's values in turn.
            RevisionState::Earlier => false,
        };
        let objects = objects.collect::<Option<_>>().filter(|_| !is_outdated);
        if objects.is_some() && !is_renewal_due {
            self.plan.requeue_at = self.plan.requeue_at.into_iter().chain(renewal_time).min();
        }
        objects.ok_or_else(|| {
            let member = Some(MemberValuesTask {
                cluster: cluster.clone(),
                output: output.clone(),
                stored_values,
                secret_version,
            });
            let request = request.clone();
            self.add_task(
                ApplicationTask {
                    target,
                    request,
                    member,
                },
                clusters,
            )
        })
    }
}

/// The Secrets that a render reads besides its request. A change of one retries a failed render.
fn list_source_keys(
    application: &ObjectKey,
    spec: &ApplicationSpec,
) -> impl Iterator<Item = ObjectKey> {
    let namespace = get_reference_namespace(application);
    let credential = (spec.source.helm.iter().flat_map(|helm| &helm.secret_ref))
        .map(|secret| SECRET.build_key(namespace, &secret.name));
    let first_chunk = (spec.source.bundle.iter())
        .map(|source| bundle::build_chunk_key(namespace, &source.digest, 0));
    credential.chain(first_chunk)
}

/// Groups `clusters` by what `output` reads of their custom kinds: the scope, which a render knows
/// only for built-in kinds and the chart's own CRDs, and if `is_namespaced`, the verbs of `admin`.
/// Returns the cluster-scoped kinds of each group.
fn partition_by_custom_kinds(
    output: &RenderOutput,
    is_namespaced: bool,
    clusters: Vec<Arc<Cluster>>,
) -> Vec<(BTreeSet<GroupKind>, Vec<Arc<Cluster>>)> {
    let mut custom_kinds: BTreeSet<GroupKind> = (output.objects.iter())
        .filter(|object| manifest::is_namespaced(object.api_version(), object.kind()).is_none())
        .map(|object| GroupKind::new(object.api_version(), object.kind()))
        .collect();
    for kind in output.objects.iter().filter_map(manifest::get_defined_kind) {
        custom_kinds.remove(&kind);
    }
    let checked_groups: BTreeSet<&str> = (output.objects.iter())
        .filter(|_| is_namespaced)
        .flat_map(limits::list_checked_groups)
        .collect();
    let mut partitions: IndexMap<_, Vec<_>> = IndexMap::new();
    for cluster in clusters {
        let is_cluster_scoped = |kind: &&GroupKind| {
            limits::iter_served_resources(&cluster, &kind.group)
                .any(|resource| resource.kind == kind.kind && resource.cluster_scoped)
        };
        let kinds: BTreeSet<_> = (custom_kinds.iter().filter(is_cluster_scoped).cloned()).collect();
        let permissions: Vec<_> = (checked_groups.iter())
            .flat_map(|group| {
                limits::iter_served_resources(&cluster, group)
                    .filter(|resource| !resource.admin_verbs.is_empty())
                    .map(move |resource| (*group, resource.clone()))
            })
            .collect();
        let has_apis = !cluster.status.api_enablements.is_empty();
        (partitions
            .entry((kinds, permissions, has_apis))
            .or_default())
        .push(cluster);
    }
    (partitions.into_iter())
        .map(|((kinds, ..), clusters)| (kinds, clusters))
        .collect()
}
