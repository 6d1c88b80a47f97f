require "active_record"
require "zlib"

# ActiveRecord may take its own lock on a second connection, where the guard's
# legacy_key would refuse it. So that lock is off, and the guard takes its key.
ActiveRecord::Base.establish_connection(url: ENV.fetch("DATABASE_URL"), advisory_locks: false)

def migrate_under_guard
  ActiveRecord::Base.connection_pool.with_connection do |connection|
    key = 2053462845 * Zlib.crc32(connection.current_database)
    # Traffic passes a migration that waits for a table, so it may wait for a minute.
    connection.execute(
      "SELECT coord.coord_migrate_guard(lock_timeout_ms => 60000, legacy_key => #{key})")

    # Rails 7.1 and later find their own table of versions.
    versions = ActiveRecord.version < Gem::Version.new("7.1") ? [ActiveRecord::SchemaMigration] : []
    ActiveRecord::MigrationContext.new("#{__dir__}/db/migrate", *versions).migrate

    connection.execute("SELECT coord.coord_migrate_release()") # Waits for the indexes.
  end
ensure
  ActiveRecord::Base.connection_pool.disconnect! # Frees the guard after an error.
end

# Each attempt takes the guard anew, since ActiveRecord drops its connection after a deadlock.
attempts = 3
begin
  migrate_under_guard
rescue StandardError => error
  # The migrator wraps the error. These are 55P03, 40P01 and 40001.
  case error.cause
  when ActiveRecord::LockWaitTimeout, ActiveRecord::Deadlocked, ActiveRecord::SerializationFailure
    raise if (attempts -= 1) <= 0
    warn "Trying again after: #{error.cause.message}"
    retry
  else
    raise
  end
end
