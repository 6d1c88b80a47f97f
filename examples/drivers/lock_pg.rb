require "pg"

def with_lock(conn, scope, id, timeout_ms, attempts: 3)
  function = id.is_a?(Array) ? "coord_lock_many" : "coord_lock"
  param = id.is_a?(Array) ? PG::TextEncoder::Array.new.encode(id) : id
  conn.transaction do
    conn.exec_params("SELECT coord.#{function}($1, $2, $3)", [scope, param, timeout_ms])
    yield
  end
rescue PG::ServerError => error
  reason = error.result&.error_field(PG::PG_DIAG_CONSTRAINT_NAME)
  state = error.result&.error_field(PG::PG_DIAG_SQLSTATE)
  raise unless reason == "coord_lock_timeout" || %w[40001 40P01].include?(state)
  raise if (attempts -= 1) <= 0
  sleep rand * 0.1
  retry
end
