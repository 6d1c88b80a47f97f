export function up(pgm) {
  pgm.noTransaction();
  pgm.createIndex("widgets", "name", {
    name: "widgets_name",
    concurrently: true,
    ifNotExists: true,
  });
}
