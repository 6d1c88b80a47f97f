require "active_record"
require "zlib"

# ActiveRecord may take its own lock on a second connection, where the guard's
# legacy_key would refuse it. So that lock is off, and the guard takes its key.
ActiveRecord::Base.establish_connection(url: ENV.fetch("DATABASE_URL"), advisory_locks: false)
connection = ActiveRecord::Base.connection
key = 2053462845 * Zlib.crc32(connection.current_database)

connection.execute("SELECT coord_migrate_guard(legacy_key => #{key})")
begin
  ActiveRecord::MigrationContext.new("#{__dir__}/db/migrate", connection.schema_migration).migrate
ensure
  connection.disconnect! # Releases the guard, and cannot hide a migration's error.
end
