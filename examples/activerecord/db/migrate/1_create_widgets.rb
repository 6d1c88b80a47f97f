class CreateWidgets < ActiveRecord::Migration[6.1]
  def up
    create_table(:widgets) { |t| t.text :name, null: false }
    execute "INSERT INTO widgets (name) VALUES ('first')"
  end
end
