export function up(pgm) {
  pgm.createTable("widgets", { id: "id", name: { type: "text", notNull: true } });
  pgm.sql("INSERT INTO widgets (name) VALUES ('first')");
}
