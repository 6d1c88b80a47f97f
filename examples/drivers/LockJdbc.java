import java.sql.Connection;
import java.sql.SQLException;
import java.util.Collection;
import java.util.concurrent.Callable;
import org.postgresql.util.PSQLException;

class LockJdbc {
    /** The connection must have auto-commit off. */
    static <T> T withLock(Connection conn, String scope, Object id, double timeoutMs,
                          Callable<T> work) throws Exception {
        var function = id instanceof Collection ? "coord_lock_many" : "coord_lock";
        var param = id instanceof Collection<?> c ? conn.createArrayOf("text", c.toArray()) : id;
        for (int attempts = 3; ; ) {
            try (var lock = conn.prepareStatement("SELECT coord." + function + "(?, ?, ?)")) {
                lock.setString(1, scope);
                lock.setObject(2, param);
                lock.setDouble(3, timeoutMs);
                lock.execute();
                T result = work.call();
                conn.commit();
                return result;
            } catch (Exception error) {
                try {
                    conn.rollback();
                } catch (SQLException second) {
                    error.addSuppressed(second);
                }
                boolean retry = error instanceof PSQLException e
                    && ("coord_lock_timeout".equals(reason(e))
                        || "40001".equals(e.getSQLState()) || "40P01".equals(e.getSQLState()));
                if (!retry || --attempts <= 0) throw error;
            }
            Thread.sleep((long) (Math.random() * 100));
        }
    }

    static String reason(PSQLException error) {
        var fields = error.getServerErrorMessage();
        return fields == null ? null : fields.getConstraint();
    }
}
