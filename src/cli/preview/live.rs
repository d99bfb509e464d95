//! Reads the planner's inputs from a live hub.

mod bindings;
mod peers;
mod shared_inputs;
mod template_filter;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Once;

use anyhow::{Context, ensure};
use futures::future::LocalBoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use rayon::prelude::*;
use serde_json::Value;

use self::bindings::build_binding_keys;
use self::shared_inputs::SharedInputSource;
pub(crate) use self::shared_inputs::narrow_scope_for_tenant;
pub(crate) use self::template_filter::TemplateFilter;
use crate::api::application::is_application_key;
use crate::api::binding::ResourceBinding;
use crate::api::object::{
    GroupKind, ObjectExt, ObjectKey, as_items, format_truncated_list, get_api_group,
};
use crate::api::selector::{ResourceSelector, TypePattern};
use crate::api::{self, KnownResource};
use crate::application::ApplicationRenderer;
use crate::cli::app::renderer::render_application;
use crate::cli::objects::lookup::{ObjectDetail, build_name_selector, read_object};
use crate::cli::objects::resource_args;
use crate::cli::{MAX_CONCURRENT_REQUESTS, clients};
use crate::database::render::DatabaseCatalog;
use crate::manifest::is_built_in;
use crate::preview::application::plan_with_renderer;
use crate::propagation::interpreter::{InterpreterRegistry, is_propagatable_kind};
use crate::propagation::plan::{
    ApplicationCatalog, PlanContext, PlanObjects, PlanSet, ResourceTemplate,
};
use crate::propagation::scheduler::CompiledPropagationPolicy;
use crate::runtime::client::{Client, DiscoveryResult, Error, ListQuery, ServedResource};
use crate::runtime::stderr::print_stderr;

/// The kinds that any plan can read, in addition to [`PlanContext::KINDS`].
pub(super) const PLAN_INPUT_KINDS: [KnownResource; 7] = [
    api::RESOURCE_BINDING,
    api::CLUSTER_RESOURCE_BINDING,
    api::NAMESPACE,
    api::CLUSTER_DEFINITION,
    api::CLUSTER_VERSION,
    api::CONFIG_CONSTRAINT,
    api::SERVICE_DESCRIPTOR,
];
/// Above this number of namespaces, a kind is listed with one all-namespaces request.
const MAX_PER_NAMESPACE_LISTS: usize = 16;
/// Above this number of names, a kind is listed and the other objects are discarded.
const MAX_PER_NAME_LISTS: usize = 16;

/// The namespaces to plan. A plan never depends on another namespace's policies or bindings.
#[derive(Clone)]
pub(crate) enum NamespaceScope {
    All,
    /// The empty name selects cluster-scoped templates.
    Namespaces(BTreeSet<String>),
}

impl NamespaceScope {
    pub(crate) fn from_namespaces<'a>(namespaces: impl IntoIterator<Item = &'a str>) -> Self {
        Self::Namespaces(namespaces.into_iter().map(str::to_owned).collect())
    }

    fn contains_namespace(&self, namespace: &str) -> bool {
        match self {
            Self::All => true,
            Self::Namespaces(names) => names.contains(namespace),
        }
    }

    /// Returns the namespaces in scope to list `resource` in. An empty `namespace` means all.
    fn select_namespaces<'a>(
        &'a self,
        resource: &ServedResource,
        namespace: &'a str,
    ) -> Vec<&'a str> {
        let Self::Namespaces(names) = self else {
            return vec![namespace];
        };
        if resource.namespaced {
            let is_selected =
                |name: &&str| !name.is_empty() && (namespace.is_empty() || namespace == *name);
            return names
                .iter()
                .map(String::as_str)
                .filter(is_selected)
                .collect();
        }
        let kind = resource.group_kind();
        let is_shared =
            !is_propagatable_kind(&kind) && kind != api::CLUSTER_RESOURCE_BINDING.to_group_kind();
        Vec::from_iter((is_shared || self.contains_namespace("")).then_some(""))
    }
}

/// Reads the hub's Clusters, policies, hooks, bindings and database definitions, and the objects of
/// every kind and namespace that a policy selects or a template depends on. If there are
/// `named_keys`, reads only the templates that their plans need, even if no policy selects them.
pub(crate) async fn read_plan_inputs(
    client: &Client,
    scope: &NamespaceScope,
    named_keys: &[ObjectKey],
) -> anyhow::Result<PlanObjects> {
    let mut hub = HubReader::from_client(client)
        .await?
        .read_base_objects(scope.clone())
        .await?;
    hub.read_named_objects(named_keys).await?;
    hub.read_templates(&[]).await?;
    Ok(hub.into_objects())
}

/// Like [`read_plan_inputs`] for everything on Karmada, whose bindings have other fields.
pub(crate) async fn read_karmada_inputs(client: &Client) -> anyhow::Result<Vec<Value>> {
    let hub = HubReader {
        decodes_bindings: false,
        ..HubReader::from_client(client).await?
    };
    let mut hub = hub.read_base_objects(NamespaceScope::All).await?;
    hub.read_templates(&[]).await?;
    Ok(hub.into_objects().objects)
}

/// Plans the objects that [`read_plan_inputs`] returns.
pub(crate) async fn plan_hub_objects(
    client: &Client,
    scope: &NamespaceScope,
    named_keys: &[ObjectKey],
) -> anyhow::Result<PlanSet> {
    let mut hub = HubReader::from_client(client)
        .await?
        .read_base_objects(scope.clone())
        .await?;
    hub.read_named_objects(named_keys).await?;
    hub.into_plans().await
}

/// Plans and renders the hub's objects in `scope` as they would be after storing `changes`.
pub(crate) async fn plan_hub_changes(
    client: &Client,
    scope: NamespaceScope,
    changes: &[Value],
) -> anyhow::Result<PlanSet> {
    let hub = HubReader::from_client(client).await?.with_renderer();
    let mut hub = hub.read_base_objects(scope).await?;
    hub.template_filter = Some(TemplateFilter::from_keys(changes.iter().map(Value::to_key)));
    let plan_set = hub
        .read_and_plan_templates(changes, PlanUse::Result)
        .await?;
    Ok(plan_set
        .unwrap_or_else(|| plan_with_renderer(hub.merge_changes(changes), Timestamp::now(), None)))
}

/// An item of a list.
pub(crate) enum ListedObject {
    Object(Value),
    /// A valid binding.
    Binding(Box<ResourceBinding>),
}

/// Answers the list requests of a [`HubReader`] in place of the API server.
pub(crate) trait ListCache {
    /// Returns the objects of `query` that are in `filter`, if there is one.
    fn list_objects<'a>(
        &'a self,
        query: &'a ListQuery,
        filter: Option<&'a TemplateFilter>,
    ) -> LocalBoxFuture<'a, Result<Vec<ListedObject>, Error>>;
}

/// Reads hub objects incrementally. Every failed read is returned as an error or printed as a note.
pub(crate) struct HubReader<'a> {
    pub(crate) client: &'a Client,
    pub(crate) discovery: DiscoveryResult,
    /// Every object that is not in `bindings`.
    pub(crate) objects: BTreeMap<ObjectKey, Value>,
    /// The valid bindings, if `decodes_bindings` is set.
    bindings: BTreeMap<ObjectKey, ResourceBinding>,
    decodes_bindings: bool,
    scope: NamespaceScope,
    /// Restricts the templates that are read, apart from those that can depend on others. It grows
    /// by the dependencies of its templates.
    pub(crate) template_filter: Option<TemplateFilter>,
    /// The kinds whose objects can depend on a template; `None` if no policy propagates any.
    dependency_interpreters: Option<InterpreterRegistry>,
    /// An empty namespace means all namespaces.
    completed_lists: HashSet<ListKey>,
    /// The `apiVersion` and key of each object that was requested by name.
    requested_objects: HashSet<(String, ObjectKey)>,
    /// The objects that were also read at other versions than the one in `objects`.
    other_versions: BTreeMap<ObjectKey, Vec<Value>>,
    /// The custom kinds whose CRD has been requested.
    requested_crds: HashSet<ObjectKey>,
    /// `None` leaves applications unrendered, for commands that need only their placement.
    renderer: Option<ApplicationRenderer>,
    shared_inputs: SharedInputSource,
    cache: Option<&'a dyn ListCache>,
}

/// An `apiVersion`, a kind and a namespace.
type ListKey = (String, String, String);

/// A list request, and which of its objects to keep.
struct ListRequest {
    query: ListQuery,
    /// Whether only the objects of [`HubReader::template_filter`] are kept.
    is_filtered: bool,
}

/// What the plans that resolve dependencies are for.
#[derive(Clone, Copy, PartialEq)]
enum PlanUse {
    /// They are discarded, so they need only the templates that can have inputs.
    Discovery,
    Result,
}

/// How to handle an API error from a list request.
#[derive(Clone, Copy, PartialEq)]
enum ApiErrorPolicy {
    Fail,
    /// For kinds that only a wildcard selector covers. Kinds that have a binding use `Fail`.
    Skip,
}

impl<'a> HubReader<'a> {
    /// Runs API discovery, and fails if the server is not a hub.
    pub(crate) async fn from_client(client: &'a Client) -> anyhow::Result<Self> {
        Self::from_discovery(client, clients::discover_hub_resources(client).await?, None)
    }

    /// Like [`Self::from_client`], with an earlier `discovery`, and lists from `cache` if it is set.
    pub(crate) fn from_discovery(
        client: &'a Client,
        discovery: DiscoveryResult,
        cache: Option<&'a dyn ListCache>,
    ) -> anyhow::Result<Self> {
        let hub = Self {
            cache,
            client,
            discovery,
            objects: BTreeMap::new(),
            bindings: BTreeMap::new(),
            decodes_bindings: true,
            scope: NamespaceScope::All,
            template_filter: None,
            dependency_interpreters: None,
            completed_lists: HashSet::new(),
            requested_objects: HashSet::new(),
            other_versions: BTreeMap::new(),
            requested_crds: HashSet::new(),
            renderer: None,
            shared_inputs: SharedInputSource::default(),
        };
        ensure!(
            hub.find_resource(api::CLUSTER.api_version, api::CLUSTER.kind)
                .is_some(),
            clients::NOT_A_HUB
        );
        Ok(hub)
    }

    /// Makes the plans render applications, which runs helm and can download charts.
    pub(crate) fn with_renderer(self) -> Self {
        Self {
            renderer: Some(render_application),
            ..self
        }
    }

    /// Reads all plan inputs except templates.
    pub(crate) async fn read_base_objects(mut self, scope: NamespaceScope) -> anyhow::Result<Self> {
        self.scope = scope;
        let kinds = PlanContext::KINDS.iter().chain(&PLAN_INPUT_KINDS);
        let requests = kinds.map(|kind| (kind.api_version.into(), kind.kind.into(), String::new()));
        self.list_objects(self.narrow_to_scope(requests)).await?;
        Ok(self)
    }

    /// Reads the objects of `keys`, and restricts later reads to what their plans need. Does
    /// nothing if `keys` is empty.
    pub(crate) async fn read_named_objects(&mut self, keys: &[ObjectKey]) -> anyhow::Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        self.template_filter = Some(TemplateFilter::from_keys(keys.iter().cloned()));
        let kinds: HashSet<_> = keys
            .iter()
            .map(|key| (key.group_kind(), key.namespace()))
            .collect();
        let build_key = |(kind, namespace): (&GroupKind, &str)| {
            let resource = self.discovery.find_preferred(kind)?;
            Some((
                resource.api_version.clone(),
                resource.kind.clone(),
                namespace.to_owned(),
            ))
        };
        let list_keys = kinds.into_iter().filter_map(build_key).collect();
        self.list_objects(list_keys).await.map(drop)
    }

    /// Reads the templates, and plans those in scope.
    pub(crate) async fn into_plans(mut self) -> anyhow::Result<PlanSet> {
        let planned = self.read_and_plan_templates(&[], PlanUse::Result).await?;
        let scope = self.scope.clone();
        let mut plan_set = planned
            .unwrap_or_else(|| plan_with_renderer(self.into_objects(), Timestamp::now(), None));
        plan_set
            .templates
            .retain(|entry| scope.contains_namespace(entry.template.key.namespace()));
        Ok(plan_set)
    }

    pub(crate) fn find_resource(&self, api_version: &str, kind: &str) -> Option<&ServedResource> {
        resource_args::find_resource(&self.discovery, api_version, kind)
    }

    /// Returns the hub's objects, with `changes` replacing those with the same key.
    fn merge_changes(&self, changes: &[Value]) -> PlanObjects {
        self.merge_selected_changes(changes, |_| true)
    }

    /// Returns the two sides of a diff: the hub's objects, and those after `changes`, without the
    /// decoded bindings.
    pub(crate) fn into_diff_inputs(self, changes: Vec<Value>) -> (PlanObjects, Vec<Value>) {
        let before = self.into_objects();
        let changed_keys: HashSet<_> = changes.iter().map(Value::to_key).collect();
        let mut after: Vec<_> = (before.objects.par_iter())
            .filter(|object| !changed_keys.contains(&object.to_key()))
            .cloned()
            .collect();
        after.extend(changes);
        (before, after)
    }

    /// Like [`Self::merge_changes`], with only the stored objects that `is_selected` accepts, and
    /// their bindings.
    fn merge_selected_changes(
        &self,
        changes: &[Value],
        is_selected: impl Fn(&ObjectKey) -> bool,
    ) -> PlanObjects {
        let mut omitted = self.collect_unrelated_bindings();
        omitted.extend(changes.iter().map(Value::to_key));
        let objects =
            (self.objects.iter()).filter(|(key, _)| !omitted.contains(key) && is_selected(key));
        let bindings = self.bindings.iter().filter(|(key, binding)| {
            !omitted.contains(key) && is_selected(&binding.get_template_key())
        });
        PlanObjects {
            objects: (objects.map(|(_, object)| object).chain(changes).cloned()).collect(),
            bindings: bindings.map(|(_, binding)| binding.clone()).collect(),
        }
    }

    fn into_objects(mut self) -> PlanObjects {
        for key in self.collect_unrelated_bindings() {
            self.objects.remove(&key);
            self.bindings.remove(&key);
        }
        PlanObjects {
            objects: self.objects.into_values().collect(),
            bindings: self.bindings.into_values().collect(),
        }
    }

    /// Reads the templates needed to plan the hub with and without `changes`.
    pub(crate) async fn read_templates(&mut self, changes: &[Value]) -> anyhow::Result<()> {
        (self
            .read_and_plan_templates(changes, PlanUse::Discovery)
            .await)
            .map(drop)
    }

    /// Like [`Self::read_templates`]. Returns the plans with `changes` if resolving dependencies
    /// required computing them.
    async fn read_and_plan_templates(
        &mut self,
        changes: &[Value],
        plan_use: PlanUse,
    ) -> anyhow::Result<Option<PlanSet>> {
        let mut exact_keys = BTreeSet::from_iter(self.include_peers(changes));
        let mut patterns = BTreeSet::new();
        let mut has_dependencies = false;
        exact_keys.extend((self.iter_bound_templates()).map(|(_, _, list_key)| list_key));
        let has_stored_dependencies =
            (self.bindings.values()).any(|binding| !binding.spec.dependencies.is_empty());
        for object in self.objects.values().chain(changes) {
            let key = object.to_key();
            if PlanContext::is_propagation_policy(&key) {
                let policy = CompiledPropagationPolicy::from_object(object);
                has_dependencies |= policy.spec.propagate_deps;
                for selector @ ResourceSelector {
                    api_version, kind, ..
                } in &policy.spec.resource_selectors
                {
                    let namespace = if key.namespace().is_empty() {
                        &selector.namespace
                    } else {
                        key.namespace()
                    };
                    match TypePattern::from_selector(selector, key.namespace()) {
                        Some(pattern) => patterns.insert((pattern, namespace.to_owned())),
                        None => exact_keys.insert((
                            api_version.clone(),
                            kind.clone(),
                            namespace.to_owned(),
                        )),
                    };
                }
            }
        }
        if self.template_filter.is_some() && (has_dependencies || has_stored_dependencies) {
            self.dependency_interpreters = Some(self.build_interpreters());
        }
        self.list_objects(self.narrow_to_scope(exact_keys)).await?;
        self.list_objects_with_error_policy(
            self.narrow_to_scope(self.expand_patterns(&patterns)),
            ApiErrorPolicy::Skip,
        )
        .await?;
        self.choose_versions();
        self.read_crds(changes).await?;
        let omits_workloads = plan_use == PlanUse::Discovery && !has_dependencies;
        let is_planned = |key: &ObjectKey| {
            !omits_workloads
                || !is_propagatable_kind(key.group_kind())
                || PlanContext::is_context_kind(key)
                || DatabaseCatalog::accepts_key(key)
                || is_application_key(key)
                || api::CRD.matches_key(key)
        };
        has_dependencies |= self
            .objects
            .values()
            .chain(changes)
            .map(Value::to_key)
            .any(|key| api::DATABASE.matches_key(&key) || is_application_key(&key));
        has_dependencies |= self.has_secret_references(changes);
        if !has_dependencies {
            return Ok(None);
        }
        // Overrides can change a template's dependencies, so they are known only after planning.
        loop {
            let inputs = self.merge_selected_changes(changes, is_planned);
            let plan_set = plan_with_renderer(inputs, Timestamp::now(), self.renderer);
            let mut list_keys = BTreeSet::new();
            let mut required_keys = Vec::new();
            for entry in plan_set.templates.iter().filter(|entry| {
                self.scope
                    .contains_namespace(entry.template.key.namespace())
            }) {
                // An application's inputs matter only to its render, which a preview repeats
                // instead of reading the hub's stored output.
                let is_unrendered =
                    self.renderer.is_none() && is_application_key(&entry.template.key);
                let input_keys = (entry.plan.expansion.input_keys.iter())
                    .filter(|key| !is_unrendered && !ApplicationCatalog::accepts_key(key));
                // A database's configuration templates may be in any namespace.
                for key in input_keys {
                    let kind = DatabaseCatalog::KINDS
                        .into_iter()
                        .find(|kind| kind.matches_key(key));
                    list_keys.extend(kind.map(|kind| {
                        (
                            kind.api_version.into(),
                            kind.kind.into(),
                            key.namespace().into(),
                        )
                    }));
                    required_keys.push(key.clone());
                }
                let namespace = entry.template.key.namespace();
                let is_included = (self.template_filter.as_ref())
                    .is_some_and(|filter| filter.contains_key(&entry.template.key));
                for dependency in entry
                    .plan
                    .binding
                    .iter()
                    .flat_map(|spec| &spec.dependencies)
                {
                    list_keys.insert((
                        dependency.object.api_version.clone(),
                        dependency.object.kind.clone(),
                        namespace.to_owned(),
                    ));
                    required_keys.extend(is_included.then(|| dependency.object.to_key(namespace)));
                }
            }
            let mut is_filter_extended = false;
            if let Some(filter) = &mut self.template_filter {
                for key in required_keys {
                    is_filter_extended |= !filter.contains_key(&key);
                    filter.insert_key(key);
                }
            }
            if !self.list_objects(list_keys).await? && !is_filter_extended {
                return Ok(Some(plan_set));
            }
            self.read_crds(changes).await?;
        }
    }

    /// Whether an override policy on the hub or in `changes` has a `plaintext` patch with
    /// `valueFrom`, through which one Secret is an input of another.
    pub(crate) fn has_secret_references(&self, changes: &[Value]) -> bool {
        let stored_policies = self
            .objects
            .iter()
            .filter(|(key, _)| api::OVERRIDE_POLICY.matches_key(key));
        let new_policies = changes
            .iter()
            .filter(|object| api::OVERRIDE_POLICY.matches_key(&object.to_key()));
        let policies = stored_policies
            .map(|(_, policy)| policy)
            .chain(new_policies);
        policies
            .flat_map(|policy| {
                as_items(&policy["spec"]["overrideRules"])
                    .iter()
                    .chain([&policy["spec"]])
            })
            .flat_map(|rule| as_items(&rule["overriders"]["plaintext"]))
            .any(|patch| patch["valueFrom"].is_object())
    }

    fn build_interpreters(&self) -> InterpreterRegistry {
        let mut interpreters = InterpreterRegistry::default();
        for (key, object) in &self.objects {
            if api::INTERPRETER.matches_key(key) {
                // The planner reports an invalid customization.
                _ = interpreters.insert_customization(object);
            }
        }
        interpreters
    }

    /// Returns a list key for each served type that one of `patterns` matches.
    fn expand_patterns(&self, patterns: &BTreeSet<(TypePattern, String)>) -> Vec<ListKey> {
        let mut requests = Vec::new();
        for resource in self
            .discovery
            .iter_template_kinds(is_propagatable_kind)
            .map(|served| &served.resource)
        {
            for (_, namespace) in patterns
                .iter()
                .filter(|(pattern, _)| resource.is_covered_by(pattern))
            {
                requests.push((
                    resource.api_version.clone(),
                    resource.kind.clone(),
                    namespace.clone(),
                ));
            }
        }
        requests
    }

    /// Moves into `objects` the API version of each object that the hub controller plans.
    fn choose_versions(&mut self) {
        if self.other_versions.is_empty() {
            return;
        }
        let mut context = PlanContext::default();
        for (_, policy) in self
            .objects
            .iter()
            .filter(|(key, _)| PlanContext::is_propagation_policy(key))
        {
            context
                .propagation_policies
                .insert(CompiledPropagationPolicy::from_object(policy).into());
        }
        for (key, others) in &mut self.other_versions {
            let stored = build_binding_keys(key);
            let mut bindings = stored.iter().filter_map(|stored| self.bindings.get(stored));
            let binding = bindings.find(|binding| binding.get_template_key() == *key);
            let Some(object) = self.objects.get_mut(key) else {
                continue;
            };
            let versions: Vec<_> = others
                .iter()
                .chain([&*object])
                .cloned()
                .map(ResourceTemplate::new)
                .collect();
            let Some(selected) = context.select_template_version(&versions, binding) else {
                continue;
            };
            if let Some(other) = others
                .iter_mut()
                .find(|other| other.api_version() == selected.api_version)
            {
                std::mem::swap(object, other);
            }
        }
    }

    /// Reads the CRDs of custom kinds in `objects` and `changes`; plans depend on their
    /// subresources.
    async fn read_crds(&mut self, changes: &[Value]) -> anyhow::Result<()> {
        let objects = self.objects.values().chain(changes);
        let types: HashSet<_> = objects
            .map(|object| (object.api_version(), object.kind()))
            .collect();
        let is_custom = |resource: &&ServedResource| {
            !is_built_in(&resource.api_version, &resource.kind)
                && is_propagatable_kind(&resource.group_kind())
        };
        let resources = types
            .into_iter()
            .filter_map(|(api_version, kind)| self.find_resource(api_version, kind));
        let mut keys: Vec<ObjectKey> = (resources.filter(is_custom))
            .map(|resource| {
                api::CRD.build_key(
                    "",
                    &format!(
                        "{}.{}",
                        resource.plural,
                        get_api_group(&resource.api_version)
                    ),
                )
            })
            .collect();
        keys.retain(|key| {
            !self.objects.contains_key(key) && self.requested_crds.insert(key.clone())
        });
        let client = self.client;
        let resource = ServedResource::from(api::CRD);
        let get =
            async |key: &ObjectKey| match read_object(client, &resource, key, ObjectDetail::Full)
                .await
            {
                // A tenant's role may not include CRDs.
                Err(error) if error.is_forbidden() => Ok(self
                    .shared_inputs
                    .read_crd(client, &self.scope, key.name(), error)
                    .await),
                result => result.with_context(|| format!("cannot read the hub's {key}")),
            };
        let crds: Vec<_> = stream::iter(&keys)
            .map(get)
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await?;
        self.objects
            .extend(crds.into_iter().flatten().map(|crd| (crd.to_key(), crd)));
        Ok(())
    }

    fn narrow_to_scope(&self, list_keys: impl IntoIterator<Item = ListKey>) -> BTreeSet<ListKey> {
        let mut narrowed = BTreeSet::new();
        for (api_version, kind, namespace) in list_keys {
            let served = self.find_resource(&api_version, &kind);
            let namespaces = served.map_or(vec![&*namespace], |resource| {
                self.scope.select_namespaces(resource, &namespace)
            });
            narrowed.extend(
                namespaces
                    .into_iter()
                    .map(|namespace| (api_version.clone(), kind.clone(), namespace.into())),
            );
        }
        narrowed
    }

    /// Lists the served `list_keys` that are not yet listed. Returns whether any request was sent.
    pub(crate) async fn list_objects(
        &mut self,
        list_keys: BTreeSet<ListKey>,
    ) -> anyhow::Result<bool> {
        self.list_objects_with_error_policy(list_keys, ApiErrorPolicy::Fail)
            .await
    }

    fn is_list_complete(&self, list_key @ (api_version, kind, _): &ListKey) -> bool {
        self.completed_lists.contains(list_key)
            || self
                .completed_lists
                .contains(&(api_version.clone(), kind.clone(), String::new()))
    }

    /// Whether an object of `resource` can affect the plan of another template.
    fn is_dependent_kind(&self, resource: &ServedResource) -> bool {
        [api::DATABASE, api::APPLICATION, api::CLUSTER_APPLICATION]
            .iter()
            .any(|kind| resource.group_kind() == kind.to_group_kind())
            || self
                .dependency_interpreters
                .as_ref()
                .is_some_and(|interpreters| {
                    interpreters.can_have_dependencies(&resource.api_version, &resource.kind)
                })
    }

    /// Builds the requests that read `resource` in `namespaces`, and records them as sent.
    fn build_list_requests(
        &mut self,
        resource: &ServedResource,
        mut namespaces: BTreeSet<String>,
    ) -> Vec<ListRequest> {
        if !resource.namespaced {
            namespaces = [String::new()].into();
        }
        let build_key = |namespace: &str| {
            let ServedResource {
                api_version, kind, ..
            } = resource.clone();
            (api_version, kind, namespace.to_owned())
        };
        let build_request = |namespace: &str, field_selector: String, is_filtered| ListRequest {
            query: ListQuery {
                namespace: namespace.to_owned(),
                field_selector,
                ..ListQuery::new(resource.clone())
            },
            is_filtered,
        };
        let merge_namespaces = |namespaces: BTreeSet<String>| {
            if namespaces.len() > MAX_PER_NAMESPACE_LISTS || namespaces.contains("") {
                [String::new()].into()
            } else {
                namespaces
            }
        };
        let mut named_keys = BTreeSet::new();
        if let Some(filter) = &self.template_filter
            && !self.is_dependent_kind(resource)
        {
            let kind = resource.group_kind();
            for namespace in std::mem::take(&mut namespaces) {
                named_keys.extend(filter.iter_keys(&kind, &namespace).cloned());
                let included = filter.iter_namespaces(&namespace);
                namespaces.extend(
                    included
                        .filter(|name| name.is_empty() != resource.namespaced)
                        .cloned(),
                );
            }
        }
        let mut requests = Vec::new();
        for namespace in merge_namespaces(namespaces) {
            let list_key = build_key(&namespace);
            if !self.is_list_complete(&list_key) {
                self.completed_lists.insert(list_key);
                requests.push(build_request(&namespace, String::new(), false));
            }
        }
        named_keys.retain(|key| {
            !self.is_list_complete(&build_key(key.namespace()))
                && (self.requested_objects).insert((resource.api_version.clone(), key.clone()))
        });
        if named_keys.len() <= MAX_PER_NAME_LISTS {
            requests.extend(
                named_keys.iter().map(|key| {
                    build_request(key.namespace(), build_name_selector(key.name()), true)
                }),
            );
        } else {
            let namespaces = named_keys.iter().map(|key| key.namespace().to_owned());
            for namespace in merge_namespaces(namespaces.collect()) {
                requests.push(build_request(&namespace, String::new(), true));
            }
        }
        requests
    }

    async fn list_objects_with_error_policy(
        &mut self,
        list_keys: BTreeSet<ListKey>,
        error_policy: ApiErrorPolicy,
    ) -> anyhow::Result<bool> {
        let mut by_kind: BTreeMap<(String, String), BTreeSet<String>> = BTreeMap::new();
        for (api_version, kind, namespace) in list_keys {
            ensure!(
                !self.discovery.stale_api_versions.contains(&api_version),
                "API discovery fails for {api_version} on the hub"
            );
            by_kind
                .entry((api_version, kind))
                .or_default()
                .insert(namespace);
        }
        let mut requests = Vec::new();
        for ((api_version, kind), namespaces) in by_kind {
            if let Some(resource) = self.find_resource(&api_version, &kind).cloned() {
                requests.extend(self.build_list_requests(&resource, namespaces));
            }
        }
        let list = async |request: &ListRequest| match self.send_list_request(request).await {
            Err(error) if error_policy == ApiErrorPolicy::Skip && error.has_response() => {
                Ok(Err(error))
            }
            result => result.map(Ok).with_context(|| {
                format!("cannot list the hub's {}", request.query.resource.plural)
            }),
        };
        let lists: Vec<_> = stream::iter(&requests)
            .map(list)
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await?;
        let mut api_errors = BTreeMap::new();
        for (ListRequest { query, .. }, result) in requests.iter().zip(lists) {
            let resource = &query.resource;
            match result {
                Ok(objects) => {
                    for object in objects {
                        match object {
                            ListedObject::Object(object) => self.insert_object_version(object),
                            ListedObject::Binding(binding) => {
                                self.bindings.insert(binding.to_key(), *binding);
                            }
                        }
                    }
                }
                Err(error) => {
                    self.completed_lists.remove(&(
                        resource.api_version.clone(),
                        resource.kind.clone(),
                        query.namespace.clone(),
                    ));
                    self.requested_objects
                        .retain(|(_, key)| key.kind() != resource.kind);
                    api_errors.insert(&resource.plural, error);
                }
            }
        }
        if let Some(error) = api_errors.values().next() {
            // Printed once, since `wait` reads the hub repeatedly.
            static NOTE_ONCE: Once = Once::new();
            let plurals = format_truncated_list(api_errors.keys(), 5);
            NOTE_ONCE.call_once(|| {
                print_stderr!(
                    "note: wildcard selectors were not checked against {plurals}: {error}"
                )
            });
        }
        Ok(!requests.is_empty())
    }

    async fn send_list_request(&self, request: &ListRequest) -> Result<Vec<ListedObject>, Error> {
        let result = match self.cache {
            Some(cache) => {
                let filter = (self.template_filter.as_ref()).filter(|_| request.is_filtered);
                cache.list_objects(&request.query, filter).await
            }
            None => self.list_from_server(self.client, request).await,
        };
        match result {
            Err(error) => {
                let namespace = &request.query.namespace;
                let gateway = self.shared_inputs.get_fallback_client(
                    self.client,
                    &self.scope,
                    namespace,
                    error,
                );
                self.list_from_server(gateway.await?, request).await
            }
            objects => objects,
        }
    }

    async fn list_from_server(
        &self,
        client: &Client,
        request: &ListRequest,
    ) -> Result<Vec<ListedObject>, Error> {
        let ListRequest { query, is_filtered } = request;
        let filter = self.template_filter.as_ref().filter(|_| *is_filtered);
        let has_bindings = self.decodes_bindings
            && [api::RESOURCE_BINDING, api::CLUSTER_RESOURCE_BINDING]
                .iter()
                .any(|kind| kind.to_group_kind() == query.resource.group_kind());
        let decode = |json: &str| {
            if has_bindings && let Some(binding) = ResourceBinding::from_json(json) {
                return Ok(Some(ListedObject::Binding(binding.into())));
            }
            let object = query.decode_object(json)?;
            let is_included = filter.is_none_or(|filter| filter.contains_key(&object.to_key()));
            Ok(is_included.then_some(ListedObject::Object(object)))
        };
        let objects = client.list_and_map_objects(query, decode).await?;
        Ok(objects.into_iter().flatten().collect())
    }

    fn insert_object_version(&mut self, object: Value) {
        let key = object.to_key();
        match self.objects.get(&key) {
            None => _ = self.objects.insert(key, object),
            Some(known) if known.api_version() == object.api_version() => {}
            Some(_) => self.other_versions.entry(key).or_default().push(object),
        }
    }
}
