//! The fields of a database that its agent implements, and their validation.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::AgentDriver;
use super::schedule::CronSchedule;
use crate::api::object::ObjectExt;
use crate::api::{self, FieldError};
use crate::database::render::component::ResolvedDatabase;

/// Applies to `roles`, `databases` and the lists in their items.
const MAX_ITEM_COUNT: usize = 100;
/// PostgreSQL truncates longer identifiers.
const MAX_IDENTIFIER_LENGTH: usize = 63;
/// The logins that the PostgreSQL definition manages, and names that PostgreSQL reserves.
const RESERVED_ROLES: [&str; 5] = ["postgres", "replicator", "app", "public", "none"];
const RESERVED_DATABASES: [&str; 5] = [
    "postgres",
    "template0",
    "template1",
    "pgbouncer",
    "pgbouncer_auth",
];

/// `spec.backup`. Without `s3` it is KubeBlocks' own field, which has no effect.
#[derive(Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct BackupSpec {
    pub(super) enabled: bool,
    pub(super) cron_expression: String,
    pub(super) retention_period: String,
    pub(super) full_backup_period: String,
    pub(super) archive_period: String,
    pub(super) encrypted: bool,
    pub(super) s3: S3Storage,
}

impl Default for BackupSpec {
    fn default() -> Self {
        Self {
            enabled: true,
            cron_expression: "0 3 * * *".into(),
            retention_period: "7d".into(),
            full_backup_period: "7d".into(),
            archive_period: "1m".into(),
            encrypted: true,
            s3: S3Storage::default(),
        }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct S3Storage {
    endpoint: String,
    region: String,
    bucket: String,
    prefix: String,
    path_style: bool,
    pub(super) secret_name: String,
}

impl Default for S3Storage {
    fn default() -> Self {
        Self {
            endpoint: String::new(),
            region: "us-east-1".into(),
            bucket: String::new(),
            prefix: String::new(),
            path_style: true,
            secret_name: String::new(),
        }
    }
}

/// `spec.restoreFrom`: the repository and the time that a new database starts from.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RestoreSource {
    /// Empty means the namespace of the new database.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) namespace: String,
    pub(crate) database: String,
    /// Empty means the only member that has backups of `database`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) cluster: String,
    /// Selects one of several databases that had the same name on the same member.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) id: String,
    pub(crate) time: Option<Timestamp>,
    /// Whether the end of the archive is acceptable if it is before `time`.
    #[serde(skip_serializing_if = "api::is_default")]
    pub(crate) allow_earlier: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct DeclaredRole {
    pub(super) name: String,
    pub(super) login: bool,
    create_database: bool,
    connection_limit: i32,
    member_of: Vec<String>,
}

impl Default for DeclaredRole {
    fn default() -> Self {
        Self {
            name: String::new(),
            login: true,
            create_database: false,
            connection_limit: -1,
            member_of: Vec::new(),
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct DeclaredDatabase {
    name: String,
    owner: String,
    extensions: Vec<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PoolerSpec {
    mode: PoolMode,
    pool_size: u16,
    max_client_connections: u16,
}

impl Default for PoolerSpec {
    fn default() -> Self {
        Self {
            mode: PoolMode::Transaction,
            pool_size: 20,
            max_client_connections: 1000,
        }
    }
}

#[derive(Deserialize, Serialize)]
enum PoolMode {
    Session,
    Transaction,
}

/// All fields that need the agent.
#[derive(Default)]
pub(super) struct AgentSpec {
    pub(super) backup: Option<BackupSpec>,
    pub(super) restore_from: Option<RestoreSource>,
    pub(super) roles: Vec<DeclaredRole>,
    pub(super) databases: Vec<DeclaredDatabase>,
    pub(super) pooler: Option<PoolerSpec>,
}

/// Decodes `value` strictly. Errors name the field `spec.NAME`.
fn decode_spec_field<T: DeserializeOwned>(
    name: &str,
    value: Option<&Value>,
    errors: &mut Vec<FieldError>,
) -> Option<T> {
    let field = format!("spec.{name}");
    api::decode_field_strictly(&json!({&field: value?}), &field)
        .map_err(|decode_errors| errors.extend(decode_errors.0))
        .ok()
}

impl AgentSpec {
    /// Omits each field that does not decode, and adds its errors to `errors`.
    pub(super) fn from_database(database: &ResolvedDatabase, errors: &mut Vec<FieldError>) -> Self {
        let spec = &database.spec;
        let backup = spec.backup.as_ref().filter(|backup| has_storage(backup));
        Self {
            backup: decode_spec_field("backup", backup, errors),
            restore_from: decode_spec_field("restoreFrom", spec.restore_from.as_ref(), errors),
            roles: decode_spec_field("roles", spec.roles.as_ref(), errors).unwrap_or_default(),
            databases: decode_spec_field("databases", spec.databases.as_ref(), errors)
                .unwrap_or_default(),
            pooler: decode_spec_field("pooler", spec.pooler.as_ref(), errors),
        }
    }

    pub(super) fn is_backup_enabled(&self) -> bool {
        self.backup.as_ref().is_some_and(|backup| backup.enabled)
    }
}

fn has_storage(backup: &Value) -> bool {
    !backup["s3"].is_null()
}

/// Validates `backup`, `restoreFrom`, `roles`, `databases` and `pooler`.
pub(crate) fn validate_agent_fields(
    database: &ResolvedDatabase,
    errors: &mut Vec<FieldError>,
    warnings: &mut Vec<FieldError>,
) {
    let spec = AgentSpec::from_database(database, errors);
    let raw_backup = database.spec.backup.as_ref();
    if raw_backup.is_some_and(|backup| backup["enabled"] == true && !has_storage(backup)) {
        warnings.push(FieldError::new(
            "spec.backup",
            "has no effect without spec.backup.s3",
        ));
    }
    let drivers: Vec<_> = database
        .components
        .iter()
        .filter_map(|component| component.definition.pennant.agent)
        .collect();
    let is_postgresql = drivers.contains(&AgentDriver::Postgresql);
    let is_set_in_backup =
        |field: &str| spec.backup.is_some() && raw_backup.is_some_and(|raw| !raw[field].is_null());
    for (field, is_set, is_supported) in [
        ("backup.s3", spec.backup.is_some(), !drivers.is_empty()),
        (
            "backup.fullBackupPeriod",
            is_set_in_backup("fullBackupPeriod"),
            is_postgresql,
        ),
        (
            "backup.archivePeriod",
            is_set_in_backup("archivePeriod"),
            is_postgresql,
        ),
        ("roles", !spec.roles.is_empty(), is_postgresql),
        ("databases", !spec.databases.is_empty(), is_postgresql),
        ("pooler", spec.pooler.is_some(), is_postgresql),
    ] {
        if is_set && !is_supported {
            errors.push(FieldError::new(
                format!("spec.{field}"),
                format!(
                    "is not supported by {}",
                    database.definition.object.to_key()
                ),
            ));
        }
    }
    if let Some(backup) = &spec.backup {
        errors.extend(backup.build_policy().err());
        validate_storage(&backup.s3, errors);
    }
    if let Some(source) = &spec.restore_from {
        validate_restore_source(source, errors);
        if !raw_backup.is_some_and(has_storage) {
            errors.push(FieldError::new(
                "spec.restoreFrom",
                "requires spec.backup.s3, the storage to restore from",
            ));
        }
    }
    validate_roles(&spec.roles, errors);
    validate_databases(&spec, errors);
    for (field, value) in spec.pooler.iter().flat_map(|pooler| {
        [
            ("poolSize", pooler.pool_size),
            ("maxClientConnections", pooler.max_client_connections),
        ]
    }) {
        if value == 0 {
            errors.push(FieldError::new(
                format!("spec.pooler.{field}"),
                "must be at least 1",
            ));
        }
    }
}

impl BackupSpec {
    /// Builds the schedule and the periods in the form that the agent reads.
    pub(super) fn build_policy(&self) -> Result<Value, FieldError> {
        let parse_field = |field: &str, text: &str| {
            parse_period_seconds(text).ok_or_else(|| {
                FieldError::new(
                    format!("spec.backup.{field}"),
                    format!(
                        "{text:?} must be a positive number with one of the units s, m, h, d, mo \
                         and y, such as 7d"
                    ),
                )
            })
        };
        let schedule: CronSchedule = self
            .cron_expression
            .parse()
            .map_err(|cause: String| FieldError::new("spec.backup.cronExpression", cause))?;
        Ok(json!({
            "schedule": schedule,
            "retentionSeconds": parse_field("retentionPeriod", &self.retention_period)?,
            "fullBackupSeconds": parse_field("fullBackupPeriod", &self.full_backup_period)?,
            "archiveSeconds": parse_field("archivePeriod", &self.archive_period)?,
        }))
    }
}

fn parse_period_seconds(text: &str) -> Option<u32> {
    let (count, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let unit_seconds = match unit {
        "s" => 1,
        "m" => 60,
        "h" => 3600,
        "d" => 86_400,
        "mo" => 30 * 86_400,
        "y" => 365 * 86_400,
        _ => return None,
    };
    let count = count.parse::<u32>().ok().filter(|count| *count > 0)?;
    count.checked_mul(unit_seconds)
}

/// Whether `text` can be a bucket, a host name or one segment of an object key.
fn is_path_segment(text: &str) -> bool {
    let is_valid_char = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(is_valid_char)
}

fn validate_path_segment(field: String, text: &str) -> Option<FieldError> {
    let message = if text.is_empty() {
        "is required"
    } else {
        "must start with a letter or digit, and have at most 253 letters, digits, '.', '_' and '-'"
    };
    (!is_path_segment(text)).then(|| FieldError::new(field, message))
}

fn validate_storage(storage: &S3Storage, errors: &mut Vec<FieldError>) {
    let is_authority = |authority: &str| match authority.split_once(':') {
        Some((host, port)) => is_path_segment(host) && port.parse::<u16>().is_ok_and(|n| n > 0),
        None => is_path_segment(authority),
    };
    let authority = storage.endpoint.strip_prefix("https://");
    if !authority.is_some_and(is_authority) {
        errors.push(FieldError::new(
            "spec.backup.s3.endpoint",
            "must be https://HOST or https://HOST:PORT",
        ));
    }
    for (field, text) in [
        ("region", &storage.region),
        ("bucket", &storage.bucket),
        ("secretName", &storage.secret_name),
    ] {
        errors.extend(validate_path_segment(
            format!("spec.backup.s3.{field}"),
            text,
        ));
    }
    let prefix = &storage.prefix;
    if prefix.len() > 256 || !(prefix.is_empty() || prefix.split('/').all(is_path_segment)) {
        errors.push(FieldError::new(
            "spec.backup.s3.prefix",
            "must be a relative path of at most 256 characters, such as backups/production",
        ));
    }
}

fn validate_restore_source(source: &RestoreSource, errors: &mut Vec<FieldError>) {
    for (field, text) in [
        ("namespace", &source.namespace),
        ("database", &source.database),
        ("cluster", &source.cluster),
        ("id", &source.id),
    ] {
        if field == "database" || !text.is_empty() {
            errors.extend(validate_path_segment(
                format!("spec.restoreFrom.{field}"),
                text,
            ));
        }
    }
    if source.time.is_none() {
        errors.push(FieldError::new(
            "spec.restoreFrom.time",
            "is required, such as 2027-01-08T12:00:00Z",
        ));
    }
}

/// The names are also part of Secret names, so they are stricter than PostgreSQL's.
fn validate_identifier(field: String, name: &str) -> Option<FieldError> {
    let is_valid_char = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    let is_valid = name.len() <= MAX_IDENTIFIER_LENGTH
        && name.starts_with(|c: char| c.is_ascii_lowercase())
        && !name.ends_with('_')
        && name.chars().all(is_valid_char);
    let message = format!(
        "must have at most {MAX_IDENTIFIER_LENGTH} of a-z, 0-9 and '_', start with a letter, and \
         not end with '_'"
    );
    (!is_valid).then(|| FieldError::new(field, message))
}

fn validate_item_count(field: &str, item_count: usize) -> Option<FieldError> {
    let message = format!("has {item_count} items, and the limit is {MAX_ITEM_COUNT}");
    (item_count > MAX_ITEM_COUNT).then(|| FieldError::new(field, message))
}

/// Validates that the `names` of the list `field` are unique identifiers that are not `reserved`.
fn validate_names(field: &str, names: &[&str], reserved: &[&str], errors: &mut Vec<FieldError>) {
    errors.extend(validate_item_count(field, names.len()));
    for (index, name) in names.iter().enumerate().take(MAX_ITEM_COUNT) {
        let field = format!("{field}[{index}].name");
        if reserved.contains(name) || name.starts_with("pg_") || name.starts_with("pennant_") {
            errors.push(FieldError::new(field, format!("{name:?} is reserved")));
        } else if names[..index].contains(name) {
            errors.push(FieldError::new(field, format!("{name:?} is a duplicate")));
        } else {
            errors.extend(validate_identifier(field, name));
        }
    }
}

fn validate_roles(roles: &[DeclaredRole], errors: &mut Vec<FieldError>) {
    let names: Vec<_> = roles.iter().map(|role| role.name.as_str()).collect();
    validate_names("spec.roles", &names, &RESERVED_ROLES, errors);
    for (index, role) in roles.iter().enumerate().take(MAX_ITEM_COUNT) {
        let field = format!("spec.roles[{index}].memberOf");
        errors.extend(validate_item_count(&field, role.member_of.len()));
        for (parent_index, parent) in role.member_of.iter().enumerate().take(MAX_ITEM_COUNT) {
            errors.extend(validate_identifier(
                format!("{field}[{parent_index}]"),
                parent,
            ));
        }
        if role.connection_limit < -1 {
            errors.push(FieldError::new(
                format!("spec.roles[{index}].connectionLimit"),
                "must be at least -1, which means no limit",
            ));
        }
    }
}

fn validate_databases(spec: &AgentSpec, errors: &mut Vec<FieldError>) {
    let databases = &spec.databases;
    let names: Vec<_> = databases.iter().map(|item| item.name.as_str()).collect();
    validate_names("spec.databases", &names, &RESERVED_DATABASES, errors);
    for (index, database) in databases.iter().enumerate().take(MAX_ITEM_COUNT) {
        let owner = &database.owner;
        if owner != "app" && spec.roles.iter().all(|role| role.name != *owner) {
            errors.push(FieldError::new(
                format!("spec.databases[{index}].owner"),
                "must be app or a name in spec.roles",
            ));
        }
        let field = format!("spec.databases[{index}].extensions");
        errors.extend(validate_item_count(&field, database.extensions.len()));
        let extensions = database.extensions.iter().enumerate().take(MAX_ITEM_COUNT);
        for (extension_index, name) in extensions {
            errors.extend(validate_path_segment(
                format!("{field}[{extension_index}]"),
                name,
            ));
        }
    }
}
